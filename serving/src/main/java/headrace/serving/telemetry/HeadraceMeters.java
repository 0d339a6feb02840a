package headrace.serving.telemetry;

import headrace.wlm.Model;
import headrace.wlm.Registry;
import headrace.wlm.Worker;
import io.micrometer.core.instrument.Counter;
import io.micrometer.core.instrument.DistributionSummary;
import io.micrometer.core.instrument.MeterRegistry;

/** The metrics under Headrace's own names. */
final class HeadraceMeters extends ModelMeters {
    private static final double[] SECONDS = {
        0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75,
        1, 1.5, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 320
    };

    private final Counter prompt = counter("headrace.prompt.tokens", "Prompt tokens of ended requests");
    private final Counter cached = counter("headrace.cached.tokens", "Prompt tokens found in the prefix cache");
    private final Counter generated = counter("headrace.generated.tokens", "Generated tokens");
    private final Counter resumed = counter("headrace.resumed.requests", "Requests resumed after a worker crash");
    private final DistributionSummary duration = seconds("request.duration", "From a request's arrival to its end");
    private final DistributionSummary queue = seconds("queue.time", "Time a request waited to be run");
    private final DistributionSummary first = seconds("time.to.first.token", "From arrival to the first token");
    private final DistributionSummary between = seconds("time.between.tokens", "Inter-token latency");

    HeadraceMeters(MeterRegistry meters, Registry registry, String model) {
        super(meters, registry, "model", model);
        requests(200);
        gauge("headrace.queued.requests", "Requests waiting for a worker", Model::numQueued);
        gauge("headrace.running.requests", "Requests that workers hold", ofWorkers(Worker::numJobs));
        gauge("headrace.batch.size", "Sequences in running batches", ofWorkers(worker -> worker.load().numRunning()));
        gauge("headrace.workers", "Workers that can answer", ofWorkers(worker -> worker.answers() ? 1 : 0));
        gauge("headrace.kv.used.blocks", "KV cache blocks in use", ofWorkers(worker -> worker.load().numUsedBlocks()));
        gauge("headrace.kv.blocks", "KV cache blocks", ofWorkers(worker -> worker.load().numBlocks()));
        total("headrace.preemptions", "Preempted sequences", totals -> totals.numPreemptions);
        total("headrace.guessed.tokens", "Draft tokens proposed", totals -> totals.numDraftTokens);
        total("headrace.accepted.tokens", "Draft tokens accepted", totals -> totals.numAcceptedTokens);
        total("headrace.worker.restarts", "Workers started as replacements", totals -> totals.numRestarts);
    }

    @Override
    void onTokens(int count, boolean areFirst, double seconds) {
        generated.increment(count);
        (areFirst ? first : between).record(seconds);
    }

    @Override
    void onEnd(RequestStats stats) {
        requests(stats.status).increment();
        prompt.increment(stats.end.numPromptTokens());
        cached.increment(stats.end.numCachedTokens());
        resumed.increment(Math.min(1, stats.numResumptions));
        if (stats.workerId != null) {
            duration.record(stats.totalSeconds);
            queue.record(stats.queueSeconds());
        }
    }

    private Counter requests(int status) {
        String description = "Ended requests by HTTP status; 499 if the client left first";
        return counter("headrace.requests", description, "status", Integer.toString(status));
    }

    private DistributionSummary seconds(String name, String description) {
        return histogram("headrace." + name + ".seconds", description, SECONDS);
    }
}
