package headrace.serving.http;

import io.vertx.core.Future;
import io.vertx.core.buffer.Buffer;
import io.vertx.ext.web.RoutingContext;
import java.io.IOException;
import java.lang.ProcessBuilder.Redirect;

/** Serves the OpenAPI document, which Python generates from its request types when the document is first asked for. */
public final class OpenApiRoute {
    private final String python;
    private Future<Buffer> document;

    public OpenApiRoute(String python) {
        this.python = python;
    }

    public void send(RoutingContext context) {
        if (document == null || document.failed()) {
            document = context.vertx().executeBlocking(this::generate, false);
        }
        document.onFailure(context::fail)
                .onSuccess(json -> context.response().putHeader("content-type", "application/json").end(json));
    }

    private Buffer generate() throws IOException, InterruptedException {
        Process process = new ProcessBuilder(python, "-P", "-m", "headrace.dialects.openapi")
                .redirectError(Redirect.INHERIT)
                .start();
        byte[] json = process.getInputStream().readAllBytes();
        if (process.waitFor() != 0) {
            throw new IOException("Python did not write the OpenAPI description");
        }
        return Buffer.buffer(json);
    }
}
