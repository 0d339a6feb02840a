package headrace.serving;

import headrace.wlm.Model;
import headrace.wlm.Registry;
import headrace.wlm.Totals;
import headrace.wlm.Worker;
import io.micrometer.core.instrument.Counter;
import io.micrometer.core.instrument.FunctionCounter;
import io.micrometer.core.instrument.Gauge;
import io.micrometer.prometheusmetrics.PrometheusConfig;
import io.micrometer.prometheusmetrics.PrometheusMeterRegistry;
import io.vertx.ext.web.RoutingContext;
import java.util.HashSet;
import java.util.Set;
import java.util.function.ToDoubleFunction;
import java.util.function.ToLongFunction;

/** Publishes the figures of each model name, over its versions, in Prometheus's format. */
final class Metrics {
    private final PrometheusMeterRegistry meters = new PrometheusMeterRegistry(PrometheusConfig.DEFAULT);
    private final Registry registry;
    private final Set<String> published = new HashSet<>();

    Metrics(Registry registry) {
        this.registry = registry;
    }

    void countRequest(Model model, int status) {
        Counter.builder("headrace.requests")
                .description("Ended requests by HTTP status; 499 if the client left first")
                .tags("model", model.name(), "status", Integer.toString(status))
                .register(meters)
                .increment();
    }

    void scrape(RoutingContext context) {
        meters.getMeters().stream()
                .filter(meter -> !registry.names().contains(meter.getId().getTag("model")))
                .forEach(meters::remove);
        published.retainAll(registry.names());
        registry.names().stream().filter(published::add).forEach(this::publish);
        context.response().putHeader("content-type", "text/plain; version=0.0.4; charset=utf-8").end(meters.scrape());
    }

    private void publish(String name) {
        gauge(name, "queued.requests", "Requests waiting for a worker", Model::numQueued);
        gauge(name, "running.requests", "Requests that workers hold", sum(Worker::numJobs));
        gauge(name, "batch.size", "Sequences in the workers' batches", sum(each -> each.load().numRunning()));
        gauge(name, "workers", "Workers that can answer", sum(each -> each.answers() ? 1 : 0));
        gauge(name, "kv.used.blocks", "KV cache blocks that requests hold", sum(each -> each.load().numUsedBlocks()));
        gauge(name, "kv.blocks", "KV cache blocks", sum(each -> each.load().numBlocks()));
        total(name, "preemptions", "Sequences that gave up their blocks", each -> each.numPreemptions);
        total(name, "worker.restarts", "Workers started in place of another", each -> each.numRestarts);
        total(name, "prompt.tokens", "Prompt tokens of ended requests", each -> each.numPromptTokens);
        total(name, "cached.tokens", "Prompt tokens found in the prefix cache", each -> each.numCachedTokens);
        total(name, "generated.tokens", "Tokens generated for ended requests", each -> each.numGeneratedTokens);
    }

    private static ToLongFunction<Model> sum(ToLongFunction<Worker> figure) {
        return model -> model.workers().mapToLong(figure).sum();
    }

    private void gauge(String model, String name, String meaning, ToLongFunction<Model> figure) {
        Gauge.builder("headrace." + name, () ->
                        registry.running().filter(each -> each.name().equals(model)).mapToLong(figure).sum())
                .description(meaning)
                .tag("model", model)
                .register(meters);
    }

    private void total(String model, String name, String meaning, ToDoubleFunction<Totals> figure) {
        FunctionCounter.builder("headrace." + name, registry, each -> figure.applyAsDouble(each.totals(model)))
                .description(meaning)
                .tag("model", model)
                .register(meters);
    }
}
