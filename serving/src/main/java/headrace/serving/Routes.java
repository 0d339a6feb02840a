package headrace.serving;

import headrace.wlm.Registry;
import io.vertx.core.Vertx;
import io.vertx.core.http.HttpMethod;
import io.vertx.core.http.HttpServerResponse;
import io.vertx.core.json.JsonObject;
import io.vertx.ext.web.Router;
import io.vertx.ext.web.RoutingContext;
import java.util.UUID;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** The table of HTTP routes. A model's name may have slashes, as a Hub id does, so most are patterns. */
final class Routes {
    private static final Logger LOG = LoggerFactory.getLogger(Routes.class);
    private static final String KSERVE_MODEL = "/v2/models/(?<model>.+?)(?:/versions?/(?<version>[^/]+))?";

    private final Vertx vertx;
    private final Launch launch;
    private final Metrics metrics;
    private final Inference inference;
    private final Status status;
    private final Management management;
    private final Listing listing;

    Routes(Vertx vertx, Launch launch, Registry registry) {
        this.vertx = vertx;
        this.launch = launch;
        this.metrics = new Metrics(registry);
        this.inference = new Inference(launch, registry, metrics);
        this.status = new Status(registry, launch.ignoresFailedModels());
        this.management = new Management(launch, registry);
        this.listing = new Listing(registry);
    }

    Router create(boolean infers, boolean manages) {
        Router router = Router.router(vertx);
        router.route().handler(this::begin);
        router.route("/ping").handler(status::ping);
        if (infers) {
            addInference(router);
        }
        if (manages) {
            addManagement(router);
        }
        router.errorHandler(400, context -> Refusal.BAD_REQUEST.send(context, "The request's URL is malformed."));
        router.errorHandler(404, context -> Refusal.NO_ROUTE.send(context, "There is no such route here. Try "
                + (infers ? "/invocations, /v1/chat/completions or /v1/completions." : "/models.")));
        router.errorHandler(405, context -> Refusal.BAD_METHOD.send(context, "This route does not take that method."));
        router.errorHandler(500, context -> {
            if (context.failure() instanceof Parameters.Invalid invalid) {
                Refusal.BAD_REQUEST.send(context, invalid.getMessage());
            } else {
                LOG.error("A request failed in the frontend", context.failure());
                Refusal.INTERNAL.send(context, "The request failed in the frontend.");
            }
        });
        return router;
    }

    private void addInference(Router router) {
        router.route("/invocations").handler(inference.at("/invocations"));
        router.routeWithRegex("/predictions/(?<model>.+?)/?").handler(inference.at("/predictions"));
        router.postWithRegex("/models/(?<model>.+)/invoke").handler(inference.at("/invocations"));
        for (String route : new String[] {"/v1/completions", "/v1/chat/completions", "/v1/embeddings"}) {
            router.post(route).handler(inference.at(route));
        }
        router.get("/v1/models").handler(status::listModels);
        router.getWithRegex("/v1/models/(?<model>.+)").handler(status::describeModel);
        router.get("/v2").handler(status::describeServerForKserve);
        router.get("/v2/health/live").handler(RoutingContext::end);
        router.get("/v2/health/ready").handler(status::readyForKserve);
        router.postWithRegex(KSERVE_MODEL + "/infer").handler(inference.at("/v2/infer"));
        router.getWithRegex(KSERVE_MODEL + "/ready").handler(status::modelReadyForKserve);
        router.getWithRegex(KSERVE_MODEL).handler(status::describeModelForKserve);
    }

    private void addManagement(Router router) {
        router.getWithRegex("(/server)?/metrics").handler(metrics::scrape);
        router.routeWithRegex("/workflows(/.*)?").handler(context ->
                Refusal.BAD_REQUEST.send(context, "Workflows are not supported."));
        router.routeWithRegex("(/models/.+)?/adapters(/.*)?").handler(context ->
                Refusal.BAD_REQUEST.send(context, "LoRA is not enabled. Adapters are not supported."));
        router.get("/models").handler(listing::list);
        router.getWithRegex("/models/(?<model>.+?)/?").handler(listing::describe);
        router.post("/models").handler(management.guarded(management::register));
        router.putWithRegex("/models/(?<model>.+?)/?").handler(management.guarded(management::scale));
        router.deleteWithRegex("/models/(?<model>.+?)/?").handler(management.guarded(management::unregister));
        router.post("/server/logging").handler(management.guarded(management::setLogLevel));
    }

    /** What every response has. */
    private void begin(RoutingContext context) {
        String given = context.request().getHeader(launch.requestIdHeader());
        given = given == null ? context.request().getHeader("x-amzn-sagemaker-inference-id") : given;
        boolean isUsable = given != null && given.matches("\\p{Print}{1,256}");
        HttpServerResponse response = context.put(Refusal.STATUSES, launch.statuses()).response();
        response.putHeader(launch.requestIdHeader(), isUsable ? given : UUID.randomUUID().toString());
        response.putHeader("cache-control", "no-cache");
        launch.corsHeaders().forEach((name, value) -> response.putHeader("access-control-allow-" + name, value));
        if (context.request().method() == HttpMethod.OPTIONS) {
            context.json(new JsonObject());
        } else {
            context.next();
        }
    }
}
