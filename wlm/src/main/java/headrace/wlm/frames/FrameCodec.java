package headrace.wlm.frames;

import com.fasterxml.jackson.databind.DeserializationFeature;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.ObjectReader;
import com.fasterxml.jackson.databind.PropertyNamingStrategies;
import io.vertx.core.Handler;
import io.vertx.core.buffer.Buffer;
import io.vertx.core.parsetools.RecordParser;
import java.io.IOException;
import java.io.OutputStream;
import java.io.UncheckedIOException;
import java.util.Objects;
import java.util.function.Consumer;
import org.msgpack.jackson.dataformat.MessagePackFactory;

/** The wire form of a frame: a 4-byte big-endian length, then a MessagePack map with a {@code type}. */
public final class FrameCodec {
    private static final ObjectMapper MAPPER = new ObjectMapper(new MessagePackFactory())
            .setPropertyNamingStrategy(PropertyNamingStrategies.SNAKE_CASE)
            .enable(DeserializationFeature.FAIL_ON_MISSING_CREATOR_PROPERTIES);

    static {
        MAPPER.registerSubtypes(FromWorker.class.getPermittedSubclasses());
    }

    private static final ObjectReader READER = MAPPER.readerFor(FromWorker.class);

    private FrameCodec() {}

    public static Buffer encode(ToWorker frame) {
        int bodyBytes = frame instanceof ToWorker.Submit submit ? submit.body().length : 0;
        Buffer bytes = Buffer.buffer(bodyBytes + bodyBytes / 64 + 256).appendInt(0); // So that a body is copied once.
        try {
            MAPPER.writeValue(new OutputStream() {
                @Override
                public void write(int value) {
                    bytes.appendByte((byte) value);
                }

                @Override
                public void write(byte[] data, int offset, int length) {
                    bytes.appendBytes(data, offset, length);
                }
            }, frame);
            return bytes.setInt(0, bytes.length() - Integer.BYTES);
        } catch (IOException e) {
            throw new UncheckedIOException(e);
        }
    }

    /** Reassembles whole frames from bytes that are split anywhere. Throws on anything that is not a known frame. */
    public static Handler<Buffer> decoder(Consumer<FromWorker> consumer) {
        RecordParser parser = RecordParser.newFixed(Integer.BYTES);
        return parser.handler(new Handler<>() {
            private boolean hasLength;

            @Override
            public void handle(Buffer record) {
                hasLength = !hasLength;
                parser.fixedSizeMode(hasLength ? record.getInt(0) : Integer.BYTES);
                if (!hasLength) {
                    consumer.accept(decode(record));
                }
            }
        });
    }

    private static FromWorker decode(Buffer payload) {
        try {
            return Objects.requireNonNull(READER.readValue(payload.getBytes()), "A frame is nil");
        } catch (IOException e) {
            throw new UncheckedIOException(e);
        }
    }
}
