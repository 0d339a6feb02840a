package headrace.serving.http;

import headrace.serving.telemetry.RequestStats;
import headrace.serving.telemetry.Telemetry;
import headrace.wlm.frames.FromWorker.End;
import io.vertx.core.Handler;
import io.vertx.core.http.HttpMethod;
import io.vertx.core.http.HttpServerResponse;
import io.vertx.core.json.JsonObject;
import io.vertx.ext.web.RoutingContext;
import java.util.UUID;
import java.util.regex.Pattern;

/** Runs before every route: assigns the request id, starts the stats, sets CORS headers, refuses during shutdown. */
public final class RequestFilter implements Handler<RoutingContext> {
    private static final Pattern WHILE_STOPPING = Pattern.compile("/(v2/health/live|(server/)?metrics)");

    private final ServerConfig config;
    private final ClientLimits clients;
    private final Telemetry telemetry;
    private boolean isStopping;

    public RequestFilter(ServerConfig config, ClientLimits clients, Telemetry telemetry) {
        this.config = config;
        this.clients = clients;
        this.telemetry = telemetry;
    }

    /** Refuses new requests from now on, except liveness probes and metrics scrapes. */
    public void close() {
        isStopping = true;
    }

    @Override
    public void handle(RoutingContext context) {
        clients.begin(context);
        String given = context.request().getHeader(config.requestIdHeader());
        given = given == null ? context.request().getHeader("x-amzn-sagemaker-inference-id") : given;
        boolean isUsable = given != null && given.matches("\\p{Print}{1,256}");
        HttpServerResponse response = context.put(ApiError.STATUSES, config.statuses()).response();
        String id = isUsable ? given : UUID.randomUUID().toString();
        response.putHeader(config.requestIdHeader(), id).putHeader("cache-control", "no-cache");
        RequestStats stats = telemetry.open(context.request(), id);
        context.put(RequestStats.KEY, stats).addEndHandler(ending -> {
            if (!stats.hasModel()) { // Otherwise ResponseRelay closes the stats, with the worker's timings.
                int status = ending.succeeded() ? response.getStatusCode() : RequestStats.CLIENT_LEFT;
                stats.close(status, End.NOTHING, null);
            }
        });
        allowOrigin(context.request().getHeader("origin"), response);
        if (context.request().method() == HttpMethod.OPTIONS) {
            context.json(new JsonObject());
        } else if (isStopping && !WHILE_STOPPING.matcher(context.request().path()).matches()) {
            response.putHeader("retry-after", "1");
            ApiError.UNAVAILABLE.send(context, "The server is shutting down.");
        } else {
            context.next();
        }
    }

    private void allowOrigin(String origin, HttpServerResponse response) {
        if (config.corsOrigins().size() == 1 || config.corsOrigins().contains(origin)) {
            String allowed = config.corsOrigins().size() == 1 ? config.corsOrigins().get(0) : origin;
            response.putHeader("access-control-allow-origin", allowed).putHeader("vary", "origin");
        }
        config.corsHeaders().forEach((name, value) -> response.putHeader("access-control-allow-" + name, value));
    }
}
