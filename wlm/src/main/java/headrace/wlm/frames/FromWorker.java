package headrace.wlm.frames;

import com.fasterxml.jackson.annotation.JsonTypeInfo;
import java.util.Map;

/** The messages that a worker sends. */
@JsonTypeInfo(use = JsonTypeInfo.Id.SIMPLE_NAME, property = "type")
public sealed interface FromWorker {
    /** Answers Prepare. */
    record Prepared(ModelPlan plan, PoolPlan pool) implements FromWorker {}

    /**
     * Answers Load. The worker takes {@code capacity} requests at a time: as they come, or as one Batch. If it
     * {@code repeats}, they have no side effects. If it {@code beats}, its Heartbeats come whatever it is doing.
     */
    record Ready(int capacity, Integer maxModelLen, boolean takesBatches, boolean repeats, boolean beats)
            implements FromWorker {}

    /** Answers Prepare or Load. */
    record LoadFailed(String message, Cause cause) implements FromWorker {}

    /** Why a load failed. */
    enum Cause {
        MISSING,
        MEMORY,
        OTHER
    }

    /** Opens an answer. {@code abort} ends a stream if the worker dies. Null means that the body is one Chunk. */
    record Head(long requestId, int status, String reason, Map<String, String> headers, byte[] abort)
            implements FromWorker {}

    /** Part of an answer's body, which may be empty, and the worker's own record of how it came about. */
    record Chunk(long requestId, byte[] data, byte[] progress) implements FromWorker {}

    /** Comes exactly once for each Submit, cancelled or not. */
    record End(long requestId, int numPromptTokens, int numCachedTokens, int numGeneratedTokens)
            implements FromWorker {}

    /** The engine's load, a few times a second. While the steps rise, the worker is not stuck. */
    record Heartbeat(
            long numSteps, int numRunning, int numWaiting, int numUsedBlocks, int numBlocks, long numPreemptions)
            implements FromWorker {}
}
