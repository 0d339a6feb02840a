package headrace.serving;

import headrace.serving.reports.Reports;
import headrace.wlm.Registry;
import io.vertx.core.Vertx;
import io.vertx.core.http.HttpMethod;
import io.vertx.ext.web.Router;
import io.vertx.ext.web.RoutingContext;
import java.util.List;
import java.util.stream.Stream;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** The table of HTTP routes. A model's name may have slashes, as a Hub id does, so most are patterns. */
final class Routes {
    private static final Logger LOG = LoggerFactory.getLogger(Routes.class);
    private static final String KSERVE_MODEL = "/v2/models/(?<model>.+?)(?:/versions?/(?<version>[^/]+))?";
    private static final String ADAPTERS = "(?:/models/(?<model>.+?))?/adapters";
    private static final String ADAPTER = ADAPTERS + "/(?<adapter>.+)";
    private static final List<String> V1_ROUTES =
            List.of("completions", "chat/completions", "responses", "embeddings", "messages", "messages/count_tokens");

    private final Vertx vertx;
    private final Reports reports;
    private final Inference inference;
    private final Status status;
    private final Management management;
    private final Listing listing;
    private final AdapterRoutes adapters;
    private final OpenApi openApi;
    private final Intake intake;
    private final Access access;

    Routes(Vertx vertx, Launch launch, Registry registry, Intake intake, Reports reports) {
        this.intake = intake;
        this.access = new Access(launch);
        this.vertx = vertx;
        this.reports = reports;
        this.inference = new Inference(launch, registry);
        this.status = new Status(registry, launch.ignoresFailedModels());
        this.management = new Management(launch, registry, access);
        this.listing = new Listing(registry);
        this.adapters = new AdapterRoutes(registry, access);
        this.openApi = new OpenApi(launch.python());
    }

    Management management() {
        return management;
    }

    Router create(boolean infers, boolean manages) {
        Router router = Router.router(vertx);
        router.route().handler(intake);
        router.getWithRegex("(/api-doc)?/openapi\\.json").handler(openApi::send);
        router.get("/docs").handler(context -> context.redirect("/openapi.json"));
        router.getWithRegex(Console.FILES).handler(Console::send);
        router.getWithRegex("/console").handler(context -> context.redirect("console/"));
        router.route().handler(access::identify).handler(access::checkKey); // For all that follow.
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
            if (context.failure() instanceof Refusal.Raised raised) {
                raised.refusal.send(context, raised.getMessage());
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
        Stream.concat(Refusal.TGI_ROUTES.stream(), V1_ROUTES.stream().map("/v1/"::concat))
                .forEach(route -> router.post(route).handler(inference.at(route)));
        router.routeWithRegex("/(health)?").method(HttpMethod.GET).method(HttpMethod.HEAD).handler(status::health);
        router.get("/info").handler(status::info);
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
        router.getWithRegex("(/server)?/metrics").handler(reports.metrics()::scrape);
        router.routeWithRegex("(?s)/(models|adapters|server)(/.*)?").handler(access::checkManager);
        router.routeWithRegex("/workflows(/.*)?").handler(context ->
                Refusal.BAD_REQUEST.send(context, "Workflows are not supported."));
        router.getWithRegex(ADAPTERS + "/?").handler(adapters::list);
        router.getWithRegex(ADAPTER).handler(adapters::describe);
        router.postWithRegex(ADAPTERS + "/?").handler(Parameters.read(adapters::register));
        router.postWithRegex(ADAPTER + "/update").handler(Parameters.read(adapters::update));
        router.deleteWithRegex(ADAPTER).handler(Parameters.read(adapters::unregister));
        router.get("/models").handler(listing::list);
        router.getWithRegex("/models/(?<model>.+?)/?").handler(listing::describe);
        router.post("/models").handler(Parameters.read(management::register));
        router.putWithRegex("/models/(?<model>.+?)/?").handler(Parameters.read(management::resize));
        router.deleteWithRegex("/models/(?<model>.+?)/?").handler(Parameters.read(management::unregister));
        router.post("/server/logging").handler(Parameters.read(management::setLogLevel));
    }
}
