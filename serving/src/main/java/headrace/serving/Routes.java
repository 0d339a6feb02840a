package headrace.serving;

import headrace.serving.http.AccessControl;
import headrace.serving.http.ApiError;
import headrace.serving.http.ConsoleFiles;
import headrace.serving.http.OpenApiRoute;
import headrace.serving.http.RequestFilter;
import headrace.serving.http.ServerConfig;
import headrace.serving.inference.InferenceRoutes;
import headrace.serving.management.AdapterRoutes;
import headrace.serving.management.HealthAndInfoRoutes;
import headrace.serving.management.ModelAdmin;
import headrace.serving.management.ModelQueries;
import headrace.serving.management.RequestParams;
import headrace.serving.telemetry.Telemetry;
import headrace.wlm.Registry;
import io.vertx.core.Vertx;
import io.vertx.core.http.HttpMethod;
import io.vertx.ext.web.Router;
import io.vertx.ext.web.RoutingContext;
import java.util.List;
import java.util.stream.Stream;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** The table of HTTP routes. A model's name may have slashes, as a Hub id does, so most routes are regexes. */
final class Routes {
    private static final Logger LOG = LoggerFactory.getLogger(Routes.class);
    private static final String KSERVE_MODEL = "/v2/models/(?<model>.+?)(?:/versions?/(?<version>[^/]+))?";
    private static final String ADAPTERS = "(?:/models/(?<model>.+?))?/adapters";
    private static final String ADAPTER = ADAPTERS + "/(?<adapter>.+)";
    private static final List<String> V1_ROUTES = List.of("completions", "chat/completions", "responses", "embeddings",
            "messages", "messages/count_tokens", "rerank", "score", "audio/transcriptions", "audio/translations");

    private final Vertx vertx;
    private final Telemetry telemetry;
    private final InferenceRoutes inference;
    private final HealthAndInfoRoutes status;
    private final ModelAdmin admin;
    private final ModelQueries queries;
    private final AdapterRoutes adapters;
    private final OpenApiRoute openApi;
    private final RequestFilter requestFilter;
    private final AccessControl access;

    Routes(Vertx vertx, ServerConfig config, Registry registry, RequestFilter requestFilter, Telemetry telemetry) {
        this.requestFilter = requestFilter;
        this.access = new AccessControl(config);
        this.vertx = vertx;
        this.telemetry = telemetry;
        this.inference = new InferenceRoutes(config, registry);
        this.status = new HealthAndInfoRoutes(registry, config.ignoresFailedModels());
        this.admin = new ModelAdmin(config, registry, access);
        this.queries = new ModelQueries(registry);
        this.adapters = new AdapterRoutes(registry, access);
        this.openApi = new OpenApiRoute(config.python());
    }

    ModelAdmin admin() {
        return admin;
    }

    Router create(boolean servesInference, boolean servesManagement) {
        Router router = Router.router(vertx);
        router.route().handler(requestFilter);
        router.getWithRegex("(/api-doc)?/openapi\\.json").handler(openApi::send);
        router.get("/docs").handler(context -> context.redirect("/openapi.json"));
        router.getWithRegex(ConsoleFiles.FILES).handler(ConsoleFiles::send);
        router.getWithRegex("/console").handler(context -> context.redirect("console/"));
        router.route().handler(access::identify).handler(access::checkKey); // Guards the routes below.
        router.route("/ping").handler(status::ping);
        if (servesInference) {
            addInference(router);
        }
        if (servesManagement) {
            addManagement(router);
        }
        router.errorHandler(400, context -> ApiError.BAD_REQUEST.send(context, "The request's URL is malformed."));
        router.errorHandler(404, context -> ApiError.NO_ROUTE.send(context, "There is no such route here. Try "
                + (servesInference ? "/invocations, /v1/chat/completions or /v1/completions." : "/models.")));
        router.errorHandler(405, context -> ApiError.BAD_METHOD.send(context, "This route does not take that method."));
        router.errorHandler(500, context -> {
            if (context.failure() instanceof ApiError.Raised raised) {
                raised.error.send(context, raised.getMessage());
            } else {
                LOG.error("A request failed in the frontend", context.failure());
                ApiError.INTERNAL.send(context, "The request failed in the frontend.");
            }
        });
        return router;
    }

    private void addInference(Router router) {
        router.route("/invocations").handler(inference.at("/invocations"));
        router.routeWithRegex("/predictions/(?<model>.+?)/?").handler(inference.at("/predictions"));
        router.postWithRegex("/models/(?<model>.+)/invoke").handler(inference.at("/invocations"));
        Stream.of(ApiError.TGI_ROUTES, ApiError.OPENAI_LIKE_ROUTES, V1_ROUTES.stream().map("/v1/"::concat).toList())
                .flatMap(List::stream)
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
        router.getWithRegex("(/server)?/metrics").handler(telemetry.metrics()::scrape);
        router.routeWithRegex("(?s)/(models|adapters|server)(/.*)?").handler(access::checkManagementAccess);
        router.routeWithRegex("/workflows(/.*)?").handler(context ->
                ApiError.BAD_REQUEST.send(context, "Workflows are not supported."));
        router.getWithRegex(ADAPTERS + "/?").handler(adapters::list);
        router.getWithRegex(ADAPTER).handler(adapters::describe);
        router.postWithRegex(ADAPTERS + "/?").handler(RequestParams.read(adapters::register));
        router.postWithRegex(ADAPTER + "/update").handler(RequestParams.read(adapters::update));
        router.deleteWithRegex(ADAPTER).handler(RequestParams.read(adapters::unregister));
        router.get("/models").handler(queries::list);
        router.getWithRegex("/models/(?<model>.+?)/?").handler(queries::describe);
        router.post("/models").handler(RequestParams.read(admin::register));
        router.putWithRegex("/models/(?<model>.+?)/?").handler(RequestParams.read(admin::resize));
        router.deleteWithRegex("/models/(?<model>.+?)/?").handler(RequestParams.read(admin::unregister));
        router.post("/server/logging").handler(RequestParams.read(admin::setLogLevel));
    }
}
