package headrace.serving;

import io.vertx.core.buffer.Buffer;
import io.vertx.core.http.HttpServerRequest;
import io.vertx.ext.web.RoutingContext;
import java.util.ArrayList;
import java.util.List;
import java.util.Objects;
import java.util.function.Consumer;

/** Reads a request's bytes. Vert.x's BodyHandler would parse them as a form whenever curl labels them one. */
final class Bodies {
    private static final long LINGER_MILLIS = 2000;
    private static final int PART_BYTES = 64 << 10;
    private static final String NO_MEMORY = "The server has no memory for more requests. Try again shortly.";

    private final RoutingContext context;
    private final Clients.Client client;
    private final int limit;
    private List<Buffer> parts = new ArrayList<>(); // One growing buffer would be copied again and again.
    private int length;

    private Bodies(RoutingContext context, int maxBytes) {
        this.context = context;
        this.client = Clients.of(context);
        this.limit = Math.min(maxBytes, client.maxBodyBytes());
    }

    /** Past the limit it refuses the request instead of calling {@code then}. */
    static void read(RoutingContext context, int maxBytes, Consumer<byte[]> then) {
        Bodies reader = new Bodies(context, maxBytes);
        HttpServerRequest request = context.request();
        if (reader.fits(Long.parseLong(Objects.requireNonNullElse(request.getHeader("content-length"), "0")))) {
            reader.client.setAwaiting(false);
            reader.client.setRefusal(() -> reader.refuse(Refusal.OVERLOADED, NO_MEMORY));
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
        int place = 0;
        for (Buffer part : parts) {
            part.getBytes(bytes, place);
            place += part.length();
        }
        parts = null; // The request keeps this reader for as long as it waits.
        client.setRefusal(null);
        client.setAwaiting(true);
        try {
            then.accept(bytes);
        } catch (RuntimeException e) {
            context.fail(e);
        }
    }

    private boolean fits(long numBytes) {
        if (numBytes > limit) {
            refuse(Refusal.TOO_LARGE, "The body is larger than this route's limit of " + limit + " bytes.");
        }
        return numBytes <= limit;
    }

    private void refuse(Refusal refusal, String message) {
        parts = null;
        client.setRefusal(null);
        context.request().handler(null).endHandler(null);
        context.response().putHeader("connection", "close");
        refusal.send(context, message);
        // Closing at once would reset the connection, and a client that is still sending would lose the answer.
        context.vertx().setTimer(LINGER_MILLIS, ignored -> client.drop());
    }
}
