package headrace.serving;

import io.vertx.core.Future;
import io.vertx.core.buffer.Buffer;
import io.vertx.ext.web.RoutingContext;
import java.io.IOException;
import java.lang.ProcessBuilder.Redirect;

/** Serves the description of the routes. Python writes it, at the first request, from the types that parse them. */
final class OpenApi {
    private final String python;
    private Future<Buffer> document;

    OpenApi(String python) {
        this.python = python;
    }

    void send(RoutingContext context) {
        if (document == null || document.failed()) {
            document = context.vertx().executeBlocking(this::write, false);
        }
        document.onFailure(context::fail)
                .onSuccess(json -> context.response().putHeader("content-type", "application/json").end(json));
    }

    private Buffer write() throws IOException, InterruptedException {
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
