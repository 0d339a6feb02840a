package headrace.serving.management;

import headrace.serving.http.ApiError;
import headrace.serving.http.BodyReader;
import io.vertx.core.Handler;
import io.vertx.core.buffer.Buffer;
import io.vertx.core.json.DecodeException;
import io.vertx.core.json.JsonObject;
import io.vertx.ext.web.RoutingContext;
import java.util.HashMap;
import java.util.Map;
import java.util.Optional;
import java.util.function.BiConsumer;

/** The parameters of a management call, from its query or its JSON body. */
public final class RequestParams {
    private static final int MAX_BODY_BYTES = 64 << 10;

    private final JsonObject values;

    RequestParams(JsonObject values) {
        this.values = values;
    }

    RequestParams(RoutingContext context, byte[] body) {
        try {
            values = body.length == 0 ? new JsonObject() : new JsonObject(Buffer.buffer(body));
        } catch (DecodeException e) {
            throw ApiError.BAD_REQUEST.because("The body must be a JSON object, or empty.");
        }
        context.queryParams().forEach((name, value) -> values.put(name, value));
    }

    public static Handler<RoutingContext> read(BiConsumer<RoutingContext, RequestParams> action) {
        return context -> BodyReader.read(
                context, MAX_BODY_BYTES, body -> action.accept(context, new RequestParams(context, body)));
    }

    Optional<String> text(String name) {
        return Optional.ofNullable(values.getValue(name)).map(Object::toString).filter(text -> !text.isBlank());
    }

    String required(String name) {
        return text(name).orElseThrow(() -> ApiError.BAD_REQUEST.because("Parameter " + name + " is required."));
    }

    Map<String, String> all() {
        Map<String, String> all = new HashMap<>();
        values.fieldNames().forEach(name -> text(name).ifPresent(value -> all.put(name, value)));
        return all;
    }

    /** DJL's clients send -1 for "not set". */
    Optional<Integer> number(String name) {
        Optional<String> text = text(name).filter(value -> !"-1".equals(value));
        if (text.isPresent() && !text.get().matches("[0-9]{1,9}")) {
            throw ApiError.BAD_REQUEST.because("Parameter " + name + " must be a whole number.");
        }
        return text.map(Integer::valueOf);
    }
}
