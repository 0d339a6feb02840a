package headrace.serving.telemetry;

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

/** Reports each finished request to the log, the metrics and the traces. */
public final class Telemetry {
    /** {@code tracing} is null if tracing is off. */
    public record Config(boolean hasTgiMetrics, boolean hasDjlMetrics, Tracing.Config tracing) {}

    private static final Logger LOG = LoggerFactory.getLogger(Telemetry.class);
    private static final List<String> READ_ONLY_METHODS = List.of("GET", "HEAD", "OPTIONS");

    private final Metrics metrics;
    private final Optional<Tracing> tracing;

    public Telemetry(Config config, Registry registry) {
        this.metrics = new Metrics(config, registry);
        this.tracing = Optional.ofNullable(config.tracing()).map(Tracing::new);
    }

    public RequestStats open(HttpServerRequest request, String id) {
        return new RequestStats(this, request, id);
    }

    public Metrics metrics() {
        return metrics;
    }

    /** Completes when the last spans have been sent. */
    public Future<Void> stop() {
        return tracing.map(Tracing::stop).orElse(Future.succeededFuture());
    }

    /** Probes and scrapes would flood the log, so read-only requests are logged at debug level. */
    void report(RequestStats stats) {
        boolean isWork = stats.hasModel() || !READ_ONLY_METHODS.contains(stats.request.method().name());
        LoggingEventBuilder line = LOG.atLevel(isWork ? Level.INFO : Level.DEBUG)
                .addKeyValue("id", stats.id)
                .addKeyValue("method", stats.request.method().name())
                .addKeyValue("path", stats::path)
                .addKeyValue("key", stats.keyName)
                .addKeyValue("status", stats.status)
                .addKeyValue("total_ms", millis(stats.totalSeconds));
        if (stats.hasModel()) {
            metrics.onEnd(stats);
            stats.secondsByPhase().forEach((phase, seconds) -> line.addKeyValue(phase + "_ms", millis(seconds)));
            line.addKeyValue("prompt_tokens", stats.end.numPromptTokens())
                    .addKeyValue("cached_tokens", stats.end.numCachedTokens())
                    .addKeyValue("generated_tokens", stats.numGeneratedTokens)
                    .addKeyValue("model", stats.model)
                    .addKeyValue("worker", stats.workerId)
                    .addKeyValue("resumed", stats.numResumptions == 0 ? null : stats.numResumptions)
                    .addKeyValue("error", stats.failure == null ? null : name(stats.failure));
        }
        tracing.filter(ignored -> isWork).flatMap(tracer -> tracer.add(stats))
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
