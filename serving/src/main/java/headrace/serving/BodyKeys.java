package headrace.serving;

import com.fasterxml.jackson.core.JsonFactory;
import com.fasterxml.jackson.core.JsonParser;
import com.fasterxml.jackson.core.JsonToken;
import java.io.IOException;
import java.util.Optional;

/** The little that the frontend needs from a JSON body: what routes it, and which shape its refusal takes. */
record BodyKeys(Optional<String> model, boolean isOpenAi) {
    private static final JsonFactory JSON = new JsonFactory();

    static BodyKeys of(byte[] body) {
        Optional<String> model = Optional.empty();
        boolean isOpenAi = false;
        try (JsonParser parser = JSON.createParser(body)) {
            parser.nextToken();
            for (String key = parser.nextFieldName(); key != null; key = parser.nextFieldName()) {
                JsonToken value = parser.nextToken();
                if ("model".equals(key) && value == JsonToken.VALUE_STRING) {
                    model = Optional.of(parser.getText());
                }
                isOpenAi |= ("messages".equals(key) || "prompt".equals(key)) && value != JsonToken.VALUE_NULL;
                parser.skipChildren();
            }
        } catch (IOException e) {
            return new BodyKeys(model, isOpenAi); // Malformed JSON is the worker's to describe.
        }
        return new BodyKeys(model, isOpenAi);
    }
}
