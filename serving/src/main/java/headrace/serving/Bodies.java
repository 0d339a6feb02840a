package headrace.serving;

import io.vertx.core.buffer.Buffer;
import io.vertx.core.http.HttpServerRequest;
import io.vertx.ext.web.RoutingContext;
import java.util.Objects;
import java.util.function.Consumer;

/** Reads a request's bytes. Vert.x's BodyHandler would parse them as a form whenever curl labels them one. */
final class Bodies {
    private static final long LINGER_MILLIS = 2000;

    private Bodies() {}

    /** Past the limit it refuses the request instead of calling {@code then}. */
    static void read(RoutingContext context, int maxBytes, Consumer<byte[]> then) {
        HttpServerRequest request = context.request();
        if (Long.parseLong(Objects.requireNonNullElse(request.getHeader("content-length"), "0")) > maxBytes) {
            refuse(context, maxBytes);
            return;
        }
        Buffer body = Buffer.buffer();
        request.exceptionHandler(error -> request.connection().close());
        request.endHandler(ignored -> {
            try {
                then.accept(body.getBytes());
            } catch (RuntimeException e) {
                context.fail(e);
            }
        });
        request.handler(part -> {
            if (body.length() + part.length() > maxBytes) {
                refuse(context, maxBytes);
            } else {
                body.appendBuffer(part);
            }
        });
    }

    private static void refuse(RoutingContext context, int maxBytes) {
        HttpServerRequest request = context.request().handler(null).endHandler(null);
        context.response().putHeader("connection", "close");
        Refusal.TOO_LARGE.send(context, "The body is larger than the limit of " + maxBytes + " bytes.");
        // Closing at once would reset the connection, and a client that is still sending would lose the answer.
        context.vertx().setTimer(LINGER_MILLIS, ignored -> request.connection().close());
    }
}
