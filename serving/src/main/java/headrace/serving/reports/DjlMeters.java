package headrace.serving.reports;

import headrace.wlm.Registry;
import io.micrometer.core.instrument.MeterRegistry;

/** The metrics under DJL Serving's names. As there, all but the counts are those of the latest request. */
final class DjlMeters extends Meters {
    DjlMeters(MeterRegistry meters, Registry registry, String model) {
        super(meters, registry, "Model", model);
        gauge("RollingBatchSize", "Sequences in the batch", ofWorkers(each -> each.load().numRunning()));
    }

    @Override
    void onEnd(Receipt receipt) {
        counter("Response_" + receipt.status / 100 + "XX", "Ended requests").increment();
        counter("WlmError", "Requests that no worker answered").increment(receipt.failure == null ? 0 : 1);
        counter("ServerError", "Requests that failed inside").increment(receipt.status == 500 ? 1 : 0);
        if (!receipt.hasSucceeded()) {
            return;
        }
        set("RequestLatency", receipt.totalSeconds);
        set("QueueTime", receipt.queueSeconds());
        set("Preprocess", receipt.preprocessSeconds());
        set("Inference", receipt.inferenceSeconds() - receipt.end.phases().postprocessSeconds());
        set("Postprocess", receipt.end.phases().postprocessSeconds());
        set("Prediction", receipt.preprocessSeconds() + receipt.inferenceSeconds());
        if (receipt.numGeneratedTokens > 0) {
            set("TokenLatency", receipt.inferenceSeconds() / receipt.numGeneratedTokens);
            value("TokenThroughput", "Tokens a second").set(receipt.numGeneratedTokens / receipt.inferenceSeconds());
            value("OutputTokens", "Tokens").set((double) receipt.numGeneratedTokens);
        }
    }

    private void set(String name, double seconds) {
        value(name, "Microseconds").set(Math.rint(seconds * 1e6));
    }
}
