package headrace.serving.http;

import io.vertx.core.buffer.Buffer;
import io.vertx.core.http.HttpServerRequest;
import io.vertx.ext.web.RoutingContext;
import java.util.ArrayList;
import java.util.List;
import java.util.Objects;
import java.util.function.Consumer;

/** Reads a request's raw body. Vert.x's BodyHandler would parse it as a form, given curl's default content type. */
public final class BodyReader {
    private static final long LINGER_MILLIS = 2000;
    private static final int PART_BYTES = 64 << 10;
    private static final String NO_MEMORY = "The server has no memory for more requests. Try again shortly.";

    private final RoutingContext context;
    private final ClientLimits.Client client;
    private final int limit;
    private List<Buffer> parts = new ArrayList<>(); // A single buffer would be copied each time it grew.
    private int length;

    private BodyReader(RoutingContext context, int maxBytes) {
        this.context = context;
        this.client = ClientLimits.clientOf(context);
        this.limit = Math.min(maxBytes, client.maxBodyBytes());
    }

    /** Passes the whole body to {@code then}, or refuses the request if the body is too large. */
    public static void read(RoutingContext context, int maxBytes, Consumer<byte[]> then) {
        BodyReader reader = new BodyReader(context, maxBytes);
        HttpServerRequest request = context.request();
        if (reader.fits(Long.parseLong(Objects.requireNonNullElse(request.getHeader("content-length"), "0")))) {
            reader.client.setAwaitingResponse(false);
            reader.client.setOnEviction(() -> reader.refuse(ApiError.OVERLOADED, NO_MEMORY));
            request.exceptionHandler(error -> reader.client.drop());
            request.handler(reader::add).endHandler(ignored -> reader.end(then));
        }
    }

    private void add(Buffer part) {
        if (fits((long) length + part.length())) {
            length += part.length();
            if (parts.isEmpty() || parts.get(parts.size() - 1).length() + part.length() > PART_BYTES) {
                parts.add(Buffer.buffer(parts.isEmpty() ? part.length() : PART_BYTES));
            }
            parts.get(parts.size() - 1).appendBuffer(part);
        }
    }

    private void end(Consumer<byte[]> then) {
        byte[] bytes = new byte[length];
        int offset = 0;
        for (Buffer part : parts) {
            part.getBytes(bytes, offset);
            offset += part.length();
        }
        parts = null; // Frees the parts: the request holds this reader until the response ends.
        client.setOnEviction(null);
        client.setAwaitingResponse(true);
        try {
            then.accept(bytes);
        } catch (RuntimeException e) {
            context.fail(e);
        }
    }

    private boolean fits(long numBytes) {
        if (numBytes > limit) {
            refuse(ApiError.TOO_LARGE, "The body is larger than this route's limit of " + limit + " bytes.");
        }
        return numBytes <= limit;
    }

    private void refuse(ApiError error, String message) {
        parts = null;
        client.setOnEviction(null);
        context.request().handler(null).endHandler(null);
        context.response().putHeader("connection", "close");
        error.send(context, message);
        // Closing at once would reset the connection, and a client that is still sending would lose the response.
        context.vertx().setTimer(LINGER_MILLIS, ignored -> client.drop());
    }
}
