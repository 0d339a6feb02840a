package headrace.serving.telemetry;

import io.opentelemetry.api.trace.Span;
import io.opentelemetry.api.trace.SpanKind;
import io.opentelemetry.api.trace.StatusCode;
import io.opentelemetry.api.trace.Tracer;
import io.opentelemetry.api.trace.propagation.W3CTraceContextPropagator;
import io.opentelemetry.context.Context;
import io.opentelemetry.exporter.otlp.http.trace.OtlpHttpSpanExporter;
import io.opentelemetry.exporter.otlp.trace.OtlpGrpcSpanExporter;
import io.opentelemetry.sdk.resources.Resource;
import io.opentelemetry.sdk.trace.SdkTracerProvider;
import io.opentelemetry.sdk.trace.export.BatchSpanProcessor;
import io.opentelemetry.sdk.trace.export.SpanExporter;
import io.vertx.core.Future;
import io.vertx.core.Promise;
import java.time.Instant;
import java.util.Map;
import java.util.Optional;

/** Sends a request's spans over OTLP. Spans are built when the request ends, and exported on another thread. */
public final class Tracing {
    /** The OTLP collector's endpoint, and the service name that the spans carry. */
    public record Config(String endpoint, boolean isGrpc, String serviceName) {}

    private final SdkTracerProvider provider;
    private final Tracer tracer;

    Tracing(Config config) {
        SpanExporter exporter = config.isGrpc()
                ? OtlpGrpcSpanExporter.builder().setEndpoint(config.endpoint()).build()
                : OtlpHttpSpanExporter.builder().setEndpoint(config.endpoint()).build();
        provider = SdkTracerProvider.builder()
                .addResource(Resource.builder().put("service.name", config.serviceName()).build())
                .addSpanProcessor(BatchSpanProcessor.builder(exporter).build())
                .build();
        tracer = provider.get("headrace");
    }

    /** Returns the trace id, unless the caller's traceparent header turned sampling off. */
    Optional<String> add(RequestStats stats) {
        Context caller = W3CTraceContextPropagator.getInstance()
                .extract(Context.root(), stats.request, (request, name) -> request.getHeader(name));
        String method = stats.request.method().name();
        Span span = tracer.spanBuilder(stats.hasModel() ? method + " " + stats.route : method)
                .setParent(caller)
                .setSpanKind(SpanKind.SERVER)
                .setStartTimestamp(stats.received)
                .setAttribute("http.request.method", method)
                .setAttribute("url.path", stats.path())
                .setAttribute("http.response.status_code", stats.status)
                .setAttribute("headrace.request_id", stats.id)
                .startSpan();
        if (stats.hasModel()) {
            addPhases(stats, span);
        }
        if (stats.status >= 500 || stats.failure != null) {
            span.setStatus(StatusCode.ERROR, stats.failure == null ? "" : Telemetry.name(stats.failure));
        }
        span.end(after(stats.received, stats.totalSeconds));
        return Optional.of(span.getSpanContext().getTraceId()).filter(ignored -> span.getSpanContext().isSampled());
    }

    Future<Void> stop() {
        Promise<Void> stopped = Promise.promise();
        provider.shutdown().whenComplete(stopped::complete);
        return stopped.future();
    }

    /** A request's phases interleave in time, so each gets one span of its total length, laid end to end. */
    private void addPhases(RequestStats stats, Span span) {
        span.setAttribute("gen_ai.request.model", stats.model)
                .setAttribute("gen_ai.usage.input_tokens", stats.end.numPromptTokens())
                .setAttribute("gen_ai.usage.cache_read.input_tokens", stats.end.numCachedTokens())
                .setAttribute("gen_ai.usage.output_tokens", stats.numGeneratedTokens);
        Instant start = stats.received;
        for (Map.Entry<String, Double> phase : stats.secondsByPhase().entrySet()) {
            if (phase.getValue() > 0) {
                Span child = tracer.spanBuilder(phase.getKey())
                        .setParent(Context.root().with(span))
                        .setStartTimestamp(start)
                        .startSpan();
                start = after(start, phase.getValue());
                child.end(start);
            }
        }
    }

    private static Instant after(Instant start, double seconds) {
        return start.plusNanos((long) (seconds * 1e9));
    }
}
