package headrace.serving;

import headrace.wlm.Model;
import io.vertx.core.Vertx;
import io.vertx.core.http.HttpServerRequest;
import io.vertx.ext.web.Router;
import io.vertx.ext.web.RoutingContext;
import java.util.Map;
import java.util.UUID;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** The table of HTTP routes. */
final class Routes {
    private static final Logger LOG = LoggerFactory.getLogger(Routes.class);
    private static final String REQUEST_ID = "x-request-id";

    private Routes() {}

    static Router create(Vertx vertx, Map<String, Model> models) {
        Metrics metrics = new Metrics(models.values());
        Inference inference = new Inference(models, metrics);
        Status status = new Status(models);
        Router router = Router.router(vertx);
        router.route().handler(Routes::identify);
        router.route("/ping").handler(status::ping);
        router.get("/metrics").handler(metrics::scrape);
        router.get("/v1/models").handler(status::listModels);
        router.getWithRegex("/v1/models/(?<model>.+)").handler(status::describeModel); // Hub ids have slashes.
        router.post("/v1/completions").handler(inference.at("/v1/completions"));
        router.post("/v1/chat/completions").handler(inference.at("/v1/chat/completions"));
        router.route("/invocations").handler(inference.at("/invocations"));
        router.routeWithRegex("/predictions/(?<model>.+)").handler(inference.at("/predictions"));
        router.errorHandler(400, context -> Refusal.BAD_REQUEST.send(context, "The request's URL is malformed."));
        router.errorHandler(404, context -> Refusal.NO_ROUTE.send(
                context, "There is no such route. Try /invocations, /v1/chat/completions or /v1/completions."));
        router.errorHandler(405, context -> Refusal.BAD_METHOD.send(
                context, "Use POST for completions, and GET for models and metrics."));
        router.errorHandler(500, context -> {
            LOG.error("A request failed in the frontend", context.failure());
            Refusal.INTERNAL.send(context, "The request failed in the frontend.");
        });
        return router;
    }

    private static void identify(RoutingContext context) {
        HttpServerRequest request = context.request();
        String given = request.getHeader(REQUEST_ID);
        boolean isUsable = given != null && given.matches("\\p{Print}{1,256}");
        context.response().putHeader(REQUEST_ID, isUsable ? given : UUID.randomUUID().toString());
        context.next();
    }
}
