package headrace.serving;

import headrace.wlm.Model;
import headrace.wlm.ModelStats;
import io.micrometer.core.instrument.Counter;
import io.micrometer.core.instrument.FunctionCounter;
import io.micrometer.core.instrument.Gauge;
import io.micrometer.prometheusmetrics.PrometheusConfig;
import io.micrometer.prometheusmetrics.PrometheusMeterRegistry;
import io.vertx.ext.web.RoutingContext;
import java.util.Collection;
import java.util.function.ToDoubleFunction;

/** Publishes the models' figures in Prometheus's format. */
final class Metrics {
    private final PrometheusMeterRegistry registry = new PrometheusMeterRegistry(PrometheusConfig.DEFAULT);

    Metrics(Collection<Model> models) {
        for (Model model : models) {
            gauge(model, "queued.requests", "Requests waiting for a worker", ModelStats::numQueued);
            gauge(model, "running.requests", "Requests that workers hold", ModelStats::numSubmitted);
            gauge(model, "batch.size", "Sequences in the workers' batches", ModelStats::numRunningSequences);
            gauge(model, "workers", "Workers that can answer", ModelStats::numWorkers);
            gauge(model, "kv.used.blocks", "KV cache blocks that running requests hold", ModelStats::numUsedBlocks);
            gauge(model, "kv.blocks", "KV cache blocks", ModelStats::numBlocks);
            total(model, "preemptions", "Sequences that gave up their blocks", ModelStats::numPreemptions);
            total(model, "worker.restarts", "Workers started in place of another", ModelStats::numRestarts);
            total(model, "prompt.tokens", "Prompt tokens of ended requests", ModelStats::numPromptTokens);
            total(model, "cached.tokens", "Prompt tokens found in the prefix cache", ModelStats::numCachedTokens);
            total(model, "generated.tokens", "Tokens generated for ended requests", ModelStats::numGeneratedTokens);
        }
    }

    void countRequest(Model model, int status) {
        Counter.builder("headrace.requests")
                .description("Ended requests by HTTP status; 499 if the client left first")
                .tags("model", model.name(), "status", Integer.toString(status))
                .register(registry)
                .increment();
    }

    void scrape(RoutingContext context) {
        context.response().putHeader("content-type", "text/plain; version=0.0.4; charset=utf-8").end(registry.scrape());
    }

    private void gauge(Model model, String name, String meaning, ToDoubleFunction<ModelStats> figure) {
        Gauge.builder("headrace." + name, model, each -> figure.applyAsDouble(each.stats()))
                .description(meaning)
                .tag("model", model.name())
                .register(registry);
    }

    private void total(Model model, String name, String meaning, ToDoubleFunction<ModelStats> figure) {
        FunctionCounter.builder("headrace." + name, model, each -> figure.applyAsDouble(each.stats()))
                .description(meaning)
                .tag("model", model.name())
                .register(registry);
    }
}
