package headrace.serving.reports;

import headrace.wlm.Model;
import headrace.wlm.Registry;
import headrace.wlm.Worker;
import io.micrometer.core.instrument.Counter;
import io.micrometer.core.instrument.DistributionSummary;
import io.micrometer.core.instrument.MeterRegistry;

/** The metrics under Headrace's own names. */
final class OwnMeters extends Meters {
    private static final double[] SECONDS = {
        0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75,
        1, 1.5, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 320
    };

    private final Counter prompt = counter("headrace.prompt.tokens", "Prompt tokens of ended requests");
    private final Counter cached = counter("headrace.cached.tokens", "Prompt tokens found in the prefix cache");
    private final Counter generated = counter("headrace.generated.tokens", "Generated tokens");
    private final Counter resumed = counter("headrace.resumed.requests", "Ended requests that outlived a worker");
    private final DistributionSummary duration = seconds("request.duration", "From a request's arrival to its end");
    private final DistributionSummary queue = seconds("queue.time", "What a request waited to be run");
    private final DistributionSummary first = seconds("time.to.first.token", "From its arrival to its first token");
    private final DistributionSummary between = seconds("time.between.tokens", "From one of its tokens to the next");

    OwnMeters(MeterRegistry meters, Registry registry, String model) {
        super(meters, registry, "model", model);
        requests(200);
        gauge("headrace.queued.requests", "Requests waiting for a worker", Model::numQueued);
        gauge("headrace.running.requests", "Requests that workers hold", ofWorkers(Worker::numJobs));
        gauge("headrace.batch.size", "Sequences in the workers' batches", ofWorkers(each -> each.load().numRunning()));
        gauge("headrace.workers", "Workers that can answer", ofWorkers(each -> each.answers() ? 1 : 0));
        gauge("headrace.kv.used.blocks", "KV cache blocks in use", ofWorkers(each -> each.load().numUsedBlocks()));
        gauge("headrace.kv.blocks", "KV cache blocks", ofWorkers(each -> each.load().numBlocks()));
        total("headrace.preemptions", "Sequences that gave up their blocks", each -> each.numPreemptions);
        total("headrace.guessed.tokens", "Tokens that speculation proposed", each -> each.numDraftTokens);
        total("headrace.accepted.tokens", "Guessed tokens that were right", each -> each.numAcceptedTokens);
        total("headrace.worker.restarts", "Workers started in place of another", each -> each.numRestarts);
    }

    @Override
    void onTokens(int count, boolean areFirst, double seconds) {
        generated.increment(count);
        (areFirst ? first : between).record(seconds);
    }

    @Override
    void onEnd(Receipt receipt) {
        requests(receipt.status).increment();
        prompt.increment(receipt.end.numPromptTokens());
        cached.increment(receipt.end.numCachedTokens());
        resumed.increment(Math.min(1, receipt.numResumptions));
        if (receipt.workerId != null) {
            duration.record(receipt.totalSeconds);
            queue.record(receipt.queueSeconds());
        }
    }

    private Counter requests(int status) {
        String meaning = "Ended requests by HTTP status; 499 if the client left first";
        return counter("headrace.requests", meaning, "status", Integer.toString(status));
    }

    private DistributionSummary seconds(String name, String meaning) {
        return histogram("headrace." + name + ".seconds", meaning, SECONDS);
    }
}
