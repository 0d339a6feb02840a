package headrace.serving.http;

import com.fasterxml.jackson.core.JsonFactory;
import com.fasterxml.jackson.core.JsonParser;
import com.fasterxml.jackson.core.JsonToken;
import com.fasterxml.jackson.core.StreamReadConstraints;
import java.io.ByteArrayInputStream;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.util.Optional;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import java.util.zip.GZIPInputStream;

/** The few body fields that decide a request's model, queue priority, worker affinity, history and error format. */
public record BodyFields(
        Optional<String> model, long priority, Optional<Integer> cacheKey, String previousResponseId,
        boolean isOpenAi) {
    /** Parsing blocks the event loop, so the parser interns no field names and stops at a limit of JSON tokens. */
    private static final JsonFactory JSON = JsonFactory.builder()
            .disable(JsonFactory.Feature.CANONICALIZE_FIELD_NAMES)
            .streamReadConstraints(StreamReadConstraints.builder().maxTokenCount(5_000_000).build())
            .build();

    private static final long MAX_GZIP_RATIO = 50;
    private static final int MAX_UNZIPPED_BYTES = 12 << 20;
    private static final String FORM_FIELD =
            "%1$s(?:(?<=(?:^|&)%1$s)=([\\w.-]{1,256})(?:&|$)"
                    + "|(?<=; name=\"%1$s)\"\r\n(?:.{1,256}\r\n){0,4}\r\n(.{1,256})\r\n)";

    /** A field of a URL-encoded or a multipart form. The pattern starts with the name, which is quick to search for. */
    public static Optional<String> inForm(byte[] body, String name) {
        Matcher field = Pattern.compile(FORM_FIELD.formatted(name)).matcher(new String(body, StandardCharsets.UTF_8));
        return field.find() ? Optional.of(field.group(field.start(1) < 0 ? 2 : 1)) : Optional.empty();
    }

    public static BodyFields of(byte[] body) {
        Optional<String> model = Optional.empty();
        long priority = 0;
        Optional<Integer> cacheKey = Optional.empty();
        String previous = "";
        boolean isOpenAi = false;
        try (JsonParser parser = JSON.createParser(unzipped(body))) {
            parser.nextToken();
            for (String key = parser.nextFieldName(); key != null; key = parser.nextFieldName()) {
                JsonToken value = parser.nextToken();
                if ("model".equals(key) && value == JsonToken.VALUE_STRING) {
                    model = Optional.of(parser.getText());
                } else if ("priority".equals(key) && value == JsonToken.VALUE_NUMBER_INT) {
                    priority = parser.getLongValue();
                } else if ("previous_response_id".equals(key) && value == JsonToken.VALUE_STRING) {
                    previous = parser.getText();
                } else if ("parameters".equals(key) && value == JsonToken.START_OBJECT) {
                    while (parser.nextValue() != JsonToken.END_OBJECT) {
                        cacheKey = cacheKeyAt(parser, cacheKey);
                        parser.skipChildren();
                    }
                } else {
                    cacheKey = cacheKeyAt(parser, cacheKey);
                }
                isOpenAi |= ("messages".equals(key) || "prompt".equals(key)) && value != JsonToken.VALUE_NULL;
                parser.skipChildren();
            }
        } catch (IOException e) {
            return new BodyFields(model, priority, cacheKey, previous, isOpenAi); // The worker reports malformed JSON.
        }
        return new BodyFields(model, priority, cacheKey, previous, isOpenAi);
    }

    /** The worker refuses a body that unpacks to more: see body_limits.py. */
    private static byte[] unzipped(byte[] body) throws IOException {
        if (body.length < 2 || body[0] != 0x1f || body[1] != (byte) 0x8b) {
            return body;
        }
        int most = (int) Math.min(MAX_UNZIPPED_BYTES, Math.max(1 << 20, MAX_GZIP_RATIO * body.length));
        return new GZIPInputStream(new ByteArrayInputStream(body)).readNBytes(most);
    }

    private static Optional<Integer> cacheKeyAt(JsonParser parser, Optional<Integer> otherwise) throws IOException {
        boolean isKey = "prompt_cache_key".equals(parser.currentName()) && parser.currentToken().isScalarValue();
        String text = isKey ? parser.getValueAsString("") : "";
        return text.isEmpty() ? otherwise : Optional.of(text.hashCode());
    }
}
