package headrace.serving.telemetry;

import headrace.wlm.Registry;
import io.micrometer.core.instrument.MeterRegistry;

/** The metrics under DJL Serving's names. As in DJL, latency and token gauges describe the latest request. */
final class DjlMeters extends ModelMeters {
    DjlMeters(MeterRegistry meters, Registry registry, String model) {
        super(meters, registry, "Model", model);
        gauge("RollingBatchSize", "Sequences in the batch", ofWorkers(worker -> worker.load().numRunning()));
    }

    @Override
    void onEnd(RequestStats stats) {
        counter("Response_" + stats.status / 100 + "XX", "Ended requests").increment();
        counter("WlmError", "Requests that no worker answered").increment(stats.failure == null ? 0 : 1);
        counter("ServerError", "Requests that failed with an internal error").increment(stats.status == 500 ? 1 : 0);
        if (!stats.hasSucceeded()) {
            return;
        }
        set("RequestLatency", stats.totalSeconds);
        set("QueueTime", stats.queueSeconds());
        set("Preprocess", stats.preprocessSeconds());
        set("Inference", stats.inferenceSeconds() - stats.end.phases().postprocessSeconds());
        set("Postprocess", stats.end.phases().postprocessSeconds());
        set("Prediction", stats.preprocessSeconds() + stats.inferenceSeconds());
        if (stats.numGeneratedTokens > 0) {
            set("TokenLatency", stats.inferenceSeconds() / stats.numGeneratedTokens);
            value("TokenThroughput", "Tokens a second").set(stats.numGeneratedTokens / stats.inferenceSeconds());
            value("OutputTokens", "Tokens").set((double) stats.numGeneratedTokens);
        }
    }

    private void set(String name, double seconds) {
        value(name, "Microseconds").set(Math.rint(seconds * 1e6));
    }
}
