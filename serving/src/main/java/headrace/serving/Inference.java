package headrace.serving;

import headrace.wlm.Model;
import headrace.wlm.frames.ToWorker.Submit;
import io.vertx.core.Handler;
import io.vertx.core.MultiMap;
import io.vertx.core.buffer.Buffer;
import io.vertx.core.http.HttpServerRequest;
import io.vertx.ext.web.RoutingContext;
import java.time.Instant;
import java.util.HashMap;
import java.util.Locale;
import java.util.Map;
import java.util.Optional;
import java.util.UUID;
import java.util.concurrent.ThreadLocalRandom;

/** Hands a request's bytes to the model that it names. */
final class Inference {
    static final int MAX_BODY_BYTES = 64 << 20;
    private static final long LINGER_MILLIS = 2000;

    private final Map<String, Model> models;
    private final Metrics metrics;
    private long lastRequestId;

    Inference(Map<String, Model> models, Metrics metrics) {
        this.models = models;
        this.metrics = metrics;
    }

    /** Reads the body itself: Vert.x's BodyHandler would parse it as a form whenever curl labels it one. */
    Handler<RoutingContext> at(String route) {
        return context -> {
            HttpServerRequest request = context.request();
            Map<String, String> query = lowerCaseNames(context.queryParams());
            if (Long.parseLong(Optional.ofNullable(request.getHeader("content-length")).orElse("0")) > MAX_BODY_BYTES) {
                refuseAsTooLarge(context);
                return;
            }
            Buffer body = Buffer.buffer();
            request.exceptionHandler(error -> request.connection().close());
            request.endHandler(ignored -> submit(context, route, query, body.getBytes()));
            request.handler(part -> {
                if (body.length() + part.length() > MAX_BODY_BYTES) {
                    refuseAsTooLarge(context);
                } else {
                    body.appendBuffer(part);
                }
            });
        };
    }

    private void submit(RoutingContext context, String route, Map<String, String> query, byte[] body) {
        Map<String, String> headers = lowerCaseNames(context.request().headers());
        // With one model, a body's `model` is whatever the client was written for, and is not looked at.
        Optional<String> name = Optional.ofNullable(context.pathParam("model"))
                .or(() -> Optional.ofNullable(query.getOrDefault("model_name", headers.get("model_name"))))
                .or(() -> models.size() == 1 ? models.keySet().stream().findAny() : BodyKeys.of(body).model());
        if (name.isEmpty()) {
            String known = String.join(", ", models.keySet());
            Refusal.BAD_REQUEST.send(context, body, "Name a model with `model` or `model_name`: " + known + ".");
        } else if (!models.containsKey(name.get())) {
            Refusal.NO_MODEL.send(context, body, Refusal.noSuchModel(name.get(), models.keySet()));
        } else {
            long seed = ThreadLocalRandom.current().nextLong();
            String answerId = UUID.randomUUID().toString().replace("-", "");
            long now = Instant.now().getEpochSecond();
            Submit submit = new Submit(++lastRequestId, route, query, headers, body, seed, answerId, now);
            new Relay(context, models.get(name.get()), submit, metrics).start();
        }
    }

    private static void refuseAsTooLarge(RoutingContext context) {
        HttpServerRequest request = context.request().handler(null).endHandler(null);
        context.response().putHeader("connection", "close");
        Refusal.TOO_LARGE.send(context, "The body is larger than the limit of " + MAX_BODY_BYTES + " bytes.");
        // Closing at once would reset the connection, and a client that is still sending would lose the answer.
        context.vertx().setTimer(LINGER_MILLIS, ignored -> request.connection().close());
    }

    private static Map<String, String> lowerCaseNames(MultiMap pairs) {
        Map<String, String> joined = new HashMap<>();
        pairs.forEach((name, value) -> joined.merge(name.toLowerCase(Locale.ROOT), value, (a, b) -> a + ", " + b));
        return joined;
    }
}
