package headrace.serving.reports;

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

/** Sends a request's spans over OTLP. They are made when it has ended, and leave in batches, on another thread. */
public final class Traces {
    /** Where they go, and under which name. */
    public record Plan(String endpoint, boolean isGrpc, String serviceName) {}

    private final SdkTracerProvider provider;
    private final Tracer tracer;

    Traces(Plan plan) {
        SpanExporter exporter = plan.isGrpc()
                ? OtlpGrpcSpanExporter.builder().setEndpoint(plan.endpoint()).build()
                : OtlpHttpSpanExporter.builder().setEndpoint(plan.endpoint()).build();
        provider = SdkTracerProvider.builder()
                .addResource(Resource.builder().put("service.name", plan.serviceName()).build())
                .addSpanProcessor(BatchSpanProcessor.builder(exporter).build())
                .build();
        tracer = provider.get("headrace");
    }

    /** Gives the trace's id, unless the caller has chosen not to sample it. */
    Optional<String> add(Receipt receipt) {
        Context caller = W3CTraceContextPropagator.getInstance()
                .extract(Context.root(), receipt.request, (request, name) -> request.getHeader(name));
        String method = receipt.request.method().name();
        Span span = tracer.spanBuilder(receipt.hasModel() ? method + " " + receipt.route : method)
                .setParent(caller)
                .setSpanKind(SpanKind.SERVER)
                .setStartTimestamp(receipt.received)
                .setAttribute("http.request.method", method)
                .setAttribute("url.path", receipt.path())
                .setAttribute("http.response.status_code", receipt.status)
                .setAttribute("headrace.request_id", receipt.id)
                .startSpan();
        if (receipt.hasModel()) {
            addWork(receipt, span);
        }
        if (receipt.status >= 500 || receipt.failure != null) {
            span.setStatus(StatusCode.ERROR, receipt.failure == null ? "" : Reports.name(receipt.failure));
        }
        span.end(after(receipt.received, receipt.totalSeconds));
        return Optional.of(span.getSpanContext().getTraceId()).filter(ignored -> span.getSpanContext().isSampled());
    }

    Future<Void> stop() {
        Promise<Void> stopped = Promise.promise();
        provider.shutdown().whenComplete(stopped::complete);
        return stopped.future();
    }

    /** Phases interleave, so their spans are laid end to end. */
    private void addWork(Receipt receipt, Span span) {
        span.setAttribute("gen_ai.request.model", receipt.model)
                .setAttribute("gen_ai.usage.input_tokens", receipt.end.numPromptTokens())
                .setAttribute("gen_ai.usage.cache_read.input_tokens", receipt.end.numCachedTokens())
                .setAttribute("gen_ai.usage.output_tokens", receipt.numGeneratedTokens);
        Instant start = receipt.received;
        for (Map.Entry<String, Double> phase : receipt.secondsByPhase().entrySet()) {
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
