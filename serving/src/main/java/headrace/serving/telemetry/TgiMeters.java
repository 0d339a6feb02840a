package headrace.serving.telemetry;

import headrace.wlm.Job;
import headrace.wlm.Registry;
import io.micrometer.core.instrument.DistributionSummary;
import io.micrometer.core.instrument.MeterRegistry;
import java.util.stream.IntStream;

/** The metrics under TGI's names. TGI's counters lack {@code _total}, so in Micrometer they must be gauges. */
final class TgiMeters extends ModelMeters {
    private static final double[] SECONDS = IntStream.rangeClosed(1, 35).mapToDouble(k -> 1e-4 * Math.pow(1.5, k))
            .toArray();
    private static final double[] TOKENS = IntStream.rangeClosed(0, 40).mapToDouble(k -> Math.pow(2, k / 2.0))
            .map(Math::rint).distinct().toArray();

    private final DistributionSummary duration = seconds("request_duration");
    private final DistributionSummary validation = seconds("request_validation_duration");
    private final DistributionSummary queue = seconds("request_queue_duration");
    private final DistributionSummary inference = seconds("request_inference_duration");
    private final DistributionSummary perToken = seconds("request_mean_time_per_token_duration");
    private final DistributionSummary prefill = seconds("batch_inference_duration", "method", "prefill");
    private final DistributionSummary decode = seconds("batch_inference_duration", "method", "decode");
    private final DistributionSummary input = histogram("tgi_request_input_length", "Tokens", TOKENS);
    private final DistributionSummary output = histogram("tgi_request_generated_tokens", "Tokens", TOKENS);

    TgiMeters(MeterRegistry meters, Registry registry, String model) {
        super(meters, registry, "model", model);
        count(0, "count");
        count(0, "success");
        gauge("tgi_queue_size", "Queued requests", version ->
                version.numQueued() + ofWorkers(worker -> worker.load().numWaiting()).applyAsLong(version));
        gauge("tgi_batch_current_size", "Sequences in the batch", ofWorkers(worker -> worker.load().numRunning()));
    }

    @Override
    void onTokens(int count, boolean areFirst, double seconds) {
        if (!areFirst) {
            decode.record(seconds);
        }
    }

    @Override
    void onEnd(RequestStats stats) {
        count(1, "count");
        if (!stats.hasSucceeded()) {
            count(1, "failure", "err", errorOf(stats));
            return;
        }
        count(1, "success");
        duration.record(stats.totalSeconds);
        validation.record(stats.preprocessSeconds());
        queue.record(stats.queueSeconds());
        inference.record(stats.inferenceSeconds());
        if (stats.numGeneratedTokens > 0) {
            perToken.record(stats.inferenceSeconds() / stats.numGeneratedTokens);
            prefill.record(stats.end.phases().promptSeconds());
            input.record(stats.end.numPromptTokens());
            output.record(stats.numGeneratedTokens);
        }
    }

    private static String errorOf(RequestStats stats) {
        if (stats.failure != null) {
            return stats.failure == Job.Failure.QUEUE_FULL ? "overloaded" : "incomplete";
        }
        return switch (stats.status) {
            case RequestStats.CLIENT_LEFT -> "dropped";
            case 400, 413, 422 -> "validation";
            default -> "generation";
        };
    }

    private void count(int more, String name, String... labels) {
        value("tgi_request_" + name, "Ended requests", labels).updateAndGet(count -> count + more);
    }

    private DistributionSummary seconds(String name, String... labels) {
        return histogram("tgi_" + name, "Seconds", SECONDS, labels);
    }
}
