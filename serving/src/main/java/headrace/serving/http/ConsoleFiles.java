package headrace.serving.http;

import io.vertx.core.buffer.Buffer;
import io.vertx.ext.web.RoutingContext;
import java.io.IOException;
import java.io.InputStream;
import java.util.Map;
import java.util.Objects;

/** Serves the console's files from the jar. They need no API key: the page asks the user for the key. */
public final class ConsoleFiles {
    public static final String FILES = "/console/(?<file>[a-z]+\\.(?:css|js|svg))?";

    private static final Map<String, String> MIME_TYPES =
            Map.of("html", "text/html", "css", "text/css", "js", "text/javascript", "svg", "image/svg+xml");
    private static final String CSP =
            "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

    private ConsoleFiles() {}

    public static void send(RoutingContext context) {
        String file = Objects.requireNonNullElse(context.pathParam("file"), "index.html");
        String extension = file.substring(file.indexOf('.') + 1);
        try (InputStream bytes = ConsoleFiles.class.getResourceAsStream("/console/" + file)) {
            if (bytes == null) {
                context.fail(404);
                return;
            }
            context.response()
                    .putHeader("content-type", MIME_TYPES.get(extension) + "; charset=utf-8")
                    .putHeader("content-security-policy", CSP)
                    .putHeader("x-content-type-options", "nosniff")
                    .end(Buffer.buffer(bytes.readAllBytes()));
        } catch (IOException e) {
            context.fail(e);
        }
    }
}
