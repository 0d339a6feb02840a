package headrace.wlm.frames;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatThrownBy;

import com.fasterxml.jackson.databind.ObjectMapper;
import io.vertx.core.Handler;
import io.vertx.core.buffer.Buffer;
import java.io.File;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.util.ArrayList;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import java.util.Random;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

class FrameCodecTest {
    private static final List<Setting> SETTINGS =
            List.of(new Setting("option.model_id", "modèle", "serving.properties"));
    private static final ModelPlan PLAN = new ModelPlan("/models/tiny", SETTINGS, 8_000_000_000L, 3, 2, null);
    private static final Device DEVICE = new Device("gpu", List.of(2, 3));
    private static final ToWorker.Submit SUBMIT = new ToWorker.Submit(5_000_000_000L, "/invocations", "a=%20",
            Map.of("Accept", "*/*"), new byte[] {-1, '{', '}'}, Long.MIN_VALUE, "a1", 1_700_000_000,
            new byte[] {'p'}, "alice", new byte[] {'h'});
    private static final List<ToWorker> SENT = List.of(
            new ToWorker.Prepare(ToWorker.PROTOCOL_VERSION, "tiny", "s3://models/tiny", SETTINGS, List.of(), 3),
            new ToWorker.Load(ToWorker.PROTOCOL_VERSION, "tiny", null, PLAN, DEVICE, 2, 1, 4096, 5_000_000_000L),
            SUBMIT,
            new ToWorker.Batch(List.of(SUBMIT)),
            new ToWorker.Cancel(7),
            new ToWorker.ChangeAdapter(ToWorker.Action.UPDATE, "a", "/adapters/a", Map.of("pin", "true")),
            new ToWorker.LimitCache(5_000_000_000L));
    private static final List<FromWorker> RECEIVED = List.of(
            new FromWorker.Prepared(
                    PLAN, new PoolPlan("python", Map.of("A", "1"), List.of(DEVICE), 1, 2, 3, null, 4, 5, 6, 7, 8, 9,
                            null, List.of("b"), Map.of("a", "/adapters/a"), List.of("/embed"), true,
                            Map.of("max_best_of", 2), true, new MemoryPlan(-1, 2, 3))),
            new FromWorker.Ready(32, null, 4, true, true, false, 4321, "10.0.0.2", 5_000_000_000L, 6),
            new FromWorker.LoadFailed("No such 🦒", FromWorker.Cause.MISSING),
            new FromWorker.Head(7, 200, "Fine", Map.of("content-type", "text/event-stream"), true,
                    "lost\n".getBytes(UTF_8), ":\n\n".getBytes(UTF_8)),
            new FromWorker.BodyPart(7, new byte[] {0, -1}, new byte[] {'p'}, 1, new byte[] {'h'}),
            new FromWorker.End(7, 300, 256, new FromWorker.Phases(0.25, 1.5, 3, 0.125), 424),
            new FromWorker.Heartbeat(5_000_000_000L, 1, 2, 3, 4, 5, 6, 7, 8),
            new FromWorker.AdapterChanged(424, "No such weights"));

    @Test
    void encodesTheBytesThatPythonIsTestedOn() throws IOException {
        assertThat(SENT).hasSameSizeAs(ToWorker.class.getPermittedSubclasses());
        for (ToWorker frame : SENT) {
            assertThat(FrameCodec.encode(frame).getBytes()).isEqualTo(sample(frame).getBytes());
        }
    }

    @ParameterizedTest
    @ValueSource(ints = {1, 3, 50, 10_000})
    void decodesPythonsBytesHoweverTheyAreCut(int pieceLength) throws IOException {
        Buffer stream = Buffer.buffer();
        for (FromWorker frame : RECEIVED) {
            stream.appendBuffer(sample(frame));
        }
        List<FromWorker> decoded = new ArrayList<>();
        Handler<Buffer> decoder = FrameCodec.decoder(decoded::add);
        for (int start = 0; start < stream.length(); start += pieceLength) {
            decoder.handle(stream.getBuffer(start, Math.min(stream.length(), start + pieceLength)));
        }
        assertThat(decoded).map(Object::getClass).isEqualTo(List.of(FromWorker.class.getPermittedSubclasses()));
        assertThat(decoded).usingRecursiveComparison().isEqualTo(RECEIVED);
    }

    @Test
    void aFrameOfTheOtherDirectionIsAnError() {
        assertThatThrownBy(() -> FrameCodec.decoder(frame -> { }).handle(FrameCodec.encode(new ToWorker.Cancel(7))))
                .isInstanceOf(UncheckedIOException.class);
    }

    @Test
    void damagedBytesGiveFramesOrAnExceptionAndNeverAnError() throws IOException {
        Random random = new Random(1);
        int numRefused = 0;
        for (int round = 0; round < 5000; round++) {
            Buffer bytes = sample(RECEIVED.get(random.nextInt(RECEIVED.size())));
            for (int count = random.nextInt(3); count >= 0; count--) {
                bytes.setByte(random.nextInt(bytes.length()), (byte) random.nextInt());
            }
            try {
                FrameCodec.decoder(frame -> assertThat(frame).isNotNull()).handle(bytes);
            } catch (RuntimeException expected) {
                numRefused++;
            }
        }
        assertThat(numRefused).isBetween(1000, 4999);
    }

    private static Buffer sample(Object frame) throws IOException {
        File samples = new File(System.getProperty("samples"), "frames.json");
        String hex = new ObjectMapper().readTree(samples).get(frame.getClass().getSimpleName()).asText();
        return Buffer.buffer(HexFormat.of().parseHex(hex));
    }
}
