package headrace.serving.reports;

import headrace.wlm.Registry;
import io.vertx.core.Future;
import io.vertx.core.http.HttpServerRequest;
import java.util.List;
import java.util.Locale;
import java.util.Optional;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;
import org.slf4j.event.Level;
import org.slf4j.spi.LoggingEventBuilder;

/** Tells the log, the metrics and the traces of each request that ends. */
public final class Reports {
    /** {@code tracing} is null if there is to be none. */
    public record Plan(boolean hasTgiMetrics, boolean hasDjlMetrics, Traces.Plan tracing) {}

    private static final Logger LOG = LoggerFactory.getLogger(Reports.class);
    private static final List<String> READING = List.of("GET", "HEAD", "OPTIONS");

    private final Metrics metrics;
    private final Optional<Traces> traces;

    public Reports(Plan plan, Registry registry) {
        this.metrics = new Metrics(plan, registry);
        this.traces = Optional.ofNullable(plan.tracing()).map(Traces::new);
    }

    public Receipt open(HttpServerRequest request, String id) {
        return new Receipt(this, request, id);
    }

    public Metrics metrics() {
        return metrics;
    }

    /** Completes when the last spans have been sent. */
    public Future<Void> stop() {
        return traces.map(Traces::stop).orElse(Future.succeededFuture());
    }

    /** Probes and scrapes would drown the rest, so what only reads is for debugging. */
    void report(Receipt receipt) {
        boolean isWork = receipt.hasModel() || !READING.contains(receipt.request.method().name());
        LoggingEventBuilder line = LOG.atLevel(isWork ? Level.INFO : Level.DEBUG)
                .addKeyValue("id", receipt.id)
                .addKeyValue("method", receipt.request.method().name())
                .addKeyValue("path", receipt::path)
                .addKeyValue("key", receipt.keyName)
                .addKeyValue("status", receipt.status)
                .addKeyValue("total_ms", millis(receipt.totalSeconds));
        if (receipt.hasModel()) {
            metrics.onEnd(receipt);
            receipt.secondsByPhase().forEach((phase, seconds) -> line.addKeyValue(phase + "_ms", millis(seconds)));
            line.addKeyValue("prompt_tokens", receipt.end.numPromptTokens())
                    .addKeyValue("cached_tokens", receipt.end.numCachedTokens())
                    .addKeyValue("generated_tokens", receipt.numGeneratedTokens)
                    .addKeyValue("model", receipt.model)
                    .addKeyValue("worker", receipt.workerId)
                    .addKeyValue("resumed", receipt.numResumptions == 0 ? null : receipt.numResumptions)
                    .addKeyValue("error", receipt.failure == null ? null : name(receipt.failure));
        }
        traces.filter(ignored -> isWork).flatMap(each -> each.add(receipt))
                .ifPresent(id -> line.addKeyValue("trace_id", id));
        line.log("Request");
    }

    static String name(Enum<?> value) {
        return value.name().toLowerCase(Locale.ROOT);
    }

    private static double millis(double seconds) {
        return Math.round(seconds * 1e4) / 10.0;
    }
}
