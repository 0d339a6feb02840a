package headrace.wlm.frames;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatThrownBy;

import com.fasterxml.jackson.databind.ObjectMapper;
import headrace.wlm.settings.Setting;
import io.vertx.core.Handler;
import io.vertx.core.buffer.Buffer;
import java.io.File;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.util.ArrayList;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

class FrameCodecTest {
    private static final List<Setting> SETTINGS =
            List.of(new Setting("option.model_id", "modèle", "serving.properties"));
    private static final LoadPlan PLAN = new LoadPlan("/models/tiny", "native", 2, 8_000_000_000L, 0.25);
    private static final List<ToWorker> SENT = List.of(
            new ToWorker.Prepare(ToWorker.PROTOCOL_VERSION, null, SETTINGS, 2, 3),
            new ToWorker.Load(ToWorker.PROTOCOL_VERSION, "tiny", SETTINGS, PLAN),
            new ToWorker.Submit(5_000_000_000L, "/invocations", Map.of("stream", "true"), Map.of("accept", "*/*"),
                    new byte[] {-1, '{', '}'}, Long.MIN_VALUE, "a1", 1_700_000_000),
            new ToWorker.Cancel(7));
    private static final List<FromWorker> RECEIVED = List.of(
            new FromWorker.Prepared(PLAN),
            new FromWorker.Ready(32, 8192),
            new FromWorker.LoadFailed("No such 🦒"),
            new FromWorker.Head(7, 200, Map.of("content-type", "text/event-stream"), "lost\n".getBytes(UTF_8)),
            new FromWorker.Chunk(7, new byte[] {0, -1}),
            new FromWorker.End(7, 300, 256, 12),
            new FromWorker.Heartbeat(5_000_000_000L, 1, 2, 3, 4, 5));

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
        assertThat(decoded).hasSameSizeAs(FromWorker.class.getPermittedSubclasses());
        assertThat(decoded).usingRecursiveComparison().withStrictTypeChecking().isEqualTo(new ArrayList<>(RECEIVED));
    }

    @Test
    void aFrameOfTheOtherDirectionIsAnError() {
        assertThatThrownBy(() -> FrameCodec.decoder(frame -> { }).handle(FrameCodec.encode(new ToWorker.Cancel(7))))
                .isInstanceOf(UncheckedIOException.class);
    }

    private static Buffer sample(Object frame) throws IOException {
        File samples = new File(System.getProperty("samples"), "frames.json");
        String hex = new ObjectMapper().readTree(samples).get(frame.getClass().getSimpleName()).asText();
        return Buffer.buffer(HexFormat.of().parseHex(hex));
    }
}
