package headrace.serving;

import headrace.serving.reports.Receipt;
import headrace.serving.reports.Reports;
import headrace.wlm.frames.FromWorker.End;
import io.vertx.core.Handler;
import io.vertx.core.http.HttpMethod;
import io.vertx.core.http.HttpServerResponse;
import io.vertx.core.json.JsonObject;
import io.vertx.ext.web.RoutingContext;
import java.util.UUID;
import java.util.regex.Pattern;

/** What every request goes through before its route. */
final class Intake implements Handler<RoutingContext> {
    private static final Pattern WHILE_STOPPING = Pattern.compile("/(v2/health/live|(server/)?metrics)");

    private final Launch launch;
    private final Clients clients;
    private final Reports reports;
    private boolean isStopping;

    Intake(Launch launch, Clients clients, Reports reports) {
        this.launch = launch;
        this.clients = clients;
        this.reports = reports;
    }

    /** From now on new work is refused. */
    void close() {
        isStopping = true;
    }

    @Override
    public void handle(RoutingContext context) {
        clients.begin(context);
        String given = context.request().getHeader(launch.requestIdHeader());
        given = given == null ? context.request().getHeader("x-amzn-sagemaker-inference-id") : given;
        boolean isUsable = given != null && given.matches("\\p{Print}{1,256}");
        HttpServerResponse response = context.put(Refusal.STATUSES, launch.statuses()).response();
        String id = isUsable ? given : UUID.randomUUID().toString();
        response.putHeader(launch.requestIdHeader(), id).putHeader("cache-control", "no-cache");
        Receipt receipt = reports.open(context.request(), id);
        context.put(Relay.RECEIPT, receipt).addEndHandler(ending -> {
            if (!receipt.hasModel()) { // Else its Relay waits for the worker's account.
                receipt.close(ending.succeeded() ? response.getStatusCode() : Receipt.CLIENT_LEFT, End.NOTHING, null);
            }
        });
        allowOrigin(context.request().getHeader("origin"), response);
        if (context.request().method() == HttpMethod.OPTIONS) {
            context.json(new JsonObject());
        } else if (isStopping && !WHILE_STOPPING.matcher(context.request().path()).matches()) {
            response.putHeader("retry-after", "1");
            Refusal.UNAVAILABLE.send(context, "The server is shutting down.");
        } else {
            context.next();
        }
    }

    private void allowOrigin(String origin, HttpServerResponse response) {
        if (launch.corsOrigins().size() == 1 || launch.corsOrigins().contains(origin)) {
            String allowed = launch.corsOrigins().size() == 1 ? launch.corsOrigins().get(0) : origin;
            response.putHeader("access-control-allow-origin", allowed).putHeader("vary", "origin");
        }
        launch.corsHeaders().forEach((name, value) -> response.putHeader("access-control-allow-" + name, value));
    }
}
