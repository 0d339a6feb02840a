package headrace.wlm.frames;

import com.fasterxml.jackson.annotation.JsonTypeInfo;
import java.util.Map;

/** The messages that a worker sends. */
@JsonTypeInfo(use = JsonTypeInfo.Id.SIMPLE_NAME, property = "type")
public sealed interface FromWorker {
    /** Answers Prepare. */
    record Prepared(ModelPlan plan, PoolPlan pool) implements FromWorker {}

    /**
     * Answers Load. The worker holds {@code capacity} requests, and wants {@code batchSize} in a Batch. With
     * {@code isSerial} it takes no more until all have ended. With {@code repeats} its requests are safe to replay.
     * With {@code beats} it sends Heartbeats even while busy. {@code node} is null unless the worker is on a cluster.
     */
    record Ready(
            int capacity,
            Integer maxModelLen,
            int batchSize,
            boolean isSerial,
            boolean repeats,
            boolean beats,
            int pid,
            String node,
            long residentBytes,
            long cacheBytes)
            implements FromWorker {}

    /** Answers Prepare or Load. */
    record LoadFailed(String message, Cause cause) implements FromWorker {}

    /** Why a load failed. */
    enum Cause {
        MISSING,
        MEMORY,
        OTHER
    }

    /**
     * Opens an answer, whose body is a stream or one BodyPart. {@code abort} ends an open stream if the worker dies,
     * or if this Head is a late refusal. {@code keepAlive}, unless it is empty, fills a stream's silences.
     */
    record Head(
            long requestId,
            int status,
            String reason,
            Map<String, String> headers,
            boolean isStream,
            byte[] abort,
            byte[] keepAlive)
            implements FromWorker {}

    /**
     * Part of an answer's body, which may be empty, with new records for the replay log and a count of new tokens.
     * The last may have a {@code history} to keep, for a request that continues this one.
     */
    record BodyPart(long requestId, byte[] data, byte[] progress, int numTokens,
            byte[] history) implements FromWorker {}

    /** Comes exactly once for each Submit, cancelled or not. {@code lateStatus} is null unless a stream failed. */
    record End(long requestId, int numPromptTokens, int numCachedTokens, Phases phases, Integer lateStatus)
            implements FromWorker {
        /** For a request that no worker has reported on. */
        public static final End NOTHING = new End(0, 0, 0, new Phases(0, 0, 0, 0), null);
    }

    /** Where a request's time in a worker went. For the rest of its time it waited. */
    record Phases(double preprocessSeconds, double promptSeconds, double decodeSeconds, double postprocessSeconds) {}

    /**
     * The engine's load, a few times a second. While the steps rise, the worker is not stuck. {@code cacheBytes} is the
     * main memory that its KV cache cannot give up.
     */
    record Heartbeat(
            long numSteps,
            int numRunning,
            int numWaiting,
            int numUsedBlocks,
            int numBlocks,
            long numPreemptions,
            long numDraftTokens,
            long numAcceptedTokens,
            long cacheBytes)
            implements FromWorker {}

    /** Answers ChangeAdapter. An HTTP {@code status} of 300 or more means that the change was refused. */
    record AdapterChanged(int status, String message) implements FromWorker {}
}
