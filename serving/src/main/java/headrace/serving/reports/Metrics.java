package headrace.serving.reports;

import headrace.wlm.Registry;
import io.micrometer.prometheusmetrics.PrometheusConfig;
import io.micrometer.prometheusmetrics.PrometheusMeterRegistry;
import io.vertx.ext.web.RoutingContext;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;

/** Publishes the figures of each model name, over its versions, in Prometheus's format. */
public final class Metrics {
    private static final String FORMAT = "text/plain; version=0.0.4; charset=utf-8";

    private final PrometheusMeterRegistry meters = new PrometheusMeterRegistry(PrometheusConfig.DEFAULT);
    private final Map<String, List<Meters>> byModel = new HashMap<>();
    private final Reports.Plan plan;
    private final Registry registry;

    Metrics(Reports.Plan plan, Registry registry) {
        this.plan = plan;
        this.registry = registry;
        if (plan.hasDjlMetrics()) {
            meters.counter("DJLServingStart").increment();
        }
    }

    public void scrape(RoutingContext context) {
        forgetUnloaded();
        registry.names().forEach(this::of);
        Set<String> wanted = Set.copyOf(context.queryParam("name[]"));
        context.response().putHeader("content-type", FORMAT)
                .end(meters.scrape(FORMAT, wanted.isEmpty() ? null : wanted));
    }

    void onTokens(String model, int count, boolean areFirst, double seconds) {
        of(model).forEach(each -> each.onTokens(count, areFirst, seconds));
    }

    void onEnd(Receipt receipt) {
        of(receipt.model).forEach(each -> each.onEnd(receipt));
    }

    private void forgetUnloaded() {
        for (String gone : byModel.keySet().stream().filter(name -> !registry.names().contains(name)).toList()) {
            byModel.remove(gone).forEach(Meters::remove);
        }
    }

    private List<Meters> of(String name) {
        if (!byModel.containsKey(name) && registry.names().contains(name)) {
            forgetUnloaded(); // Also where nobody scrapes.
        }
        return byModel.computeIfAbsent(name, ignored -> {
            List<Meters> all = new ArrayList<>(List.of(new OwnMeters(meters, registry, name)));
            if (plan.hasTgiMetrics()) {
                all.add(new TgiMeters(meters, registry, name));
            }
            if (plan.hasDjlMetrics()) {
                all.add(new DjlMeters(meters, registry, name));
            }
            return all;
        });
    }
}
