package headrace.serving;

import io.vertx.core.buffer.Buffer;
import io.vertx.ext.web.RoutingContext;
import java.io.IOException;
import java.io.InputStream;
import java.util.Map;
import java.util.Objects;

/** Serves the console's files from the jar. They hold no secret: the page asks for the key, and sends it itself. */
final class Console {
    static final String FILES = "/console/(?<file>[a-z]+\\.(?:css|js|svg))?";

    private static final Map<String, String> TYPES =
            Map.of("html", "text/html", "css", "text/css", "js", "text/javascript", "svg", "image/svg+xml");
    private static final String POLICY =
            "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

    private Console() {}

    static void send(RoutingContext context) {
        String file = Objects.requireNonNullElse(context.pathParam("file"), "index.html");
        try (InputStream bytes = Console.class.getResourceAsStream("/console/" + file)) {
            if (bytes == null) {
                context.fail(404);
                return;
            }
            context.response()
                    .putHeader("content-type", TYPES.get(file.substring(file.indexOf('.') + 1)) + "; charset=utf-8")
                    .putHeader("content-security-policy", POLICY)
                    .putHeader("x-content-type-options", "nosniff")
                    .end(Buffer.buffer(bytes.readAllBytes()));
        } catch (IOException e) {
            context.fail(e);
        }
    }
}
