package headrace.serving.telemetry;

import headrace.wlm.Registry;
import io.micrometer.prometheusmetrics.PrometheusConfig;
import io.micrometer.prometheusmetrics.PrometheusMeterRegistry;
import io.vertx.ext.web.RoutingContext;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;

/** Publishes each model's metrics, summed over its versions, in Prometheus's format. */
public final class Metrics {
    private static final String FORMAT = "text/plain; version=0.0.4; charset=utf-8";

    private final PrometheusMeterRegistry meters = new PrometheusMeterRegistry(PrometheusConfig.DEFAULT);
    private final Map<String, List<ModelMeters>> byModel = new HashMap<>();
    private final Telemetry.Config config;
    private final Registry registry;

    Metrics(Telemetry.Config config, Registry registry) {
        this.config = config;
        this.registry = registry;
        if (config.hasDjlMetrics()) {
            meters.counter("DJLServingStart").increment();
        }
    }

    public void scrape(RoutingContext context) {
        forgetUnloaded();
        registry.names().forEach(this::metersOf);
        Set<String> wanted = Set.copyOf(context.queryParam("name[]"));
        context.response().putHeader("content-type", FORMAT)
                .end(meters.scrape(FORMAT, wanted.isEmpty() ? null : wanted));
    }

    void onTokens(String model, int count, boolean areFirst, double seconds) {
        metersOf(model).forEach(scheme -> scheme.onTokens(count, areFirst, seconds));
    }

    void onEnd(RequestStats stats) {
        metersOf(stats.model).forEach(scheme -> scheme.onEnd(stats));
    }

    private void forgetUnloaded() {
        for (String unloaded : byModel.keySet().stream().filter(name -> !registry.names().contains(name)).toList()) {
            byModel.remove(unloaded).forEach(ModelMeters::remove);
        }
    }

    private List<ModelMeters> metersOf(String name) {
        if (!byModel.containsKey(name) && registry.names().contains(name)) {
            forgetUnloaded(); // Here too, in case nothing ever scrapes.
        }
        return byModel.computeIfAbsent(name, ignored -> {
            List<ModelMeters> all = new ArrayList<>(List.of(new HeadraceMeters(meters, registry, name)));
            if (config.hasTgiMetrics()) {
                all.add(new TgiMeters(meters, registry, name));
            }
            if (config.hasDjlMetrics()) {
                all.add(new DjlMeters(meters, registry, name));
            }
            return all;
        });
    }
}
