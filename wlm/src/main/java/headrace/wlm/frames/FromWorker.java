package headrace.wlm.frames;

import com.fasterxml.jackson.annotation.JsonTypeInfo;
import java.util.Map;

/** The messages that a worker sends. */
@JsonTypeInfo(use = JsonTypeInfo.Id.SIMPLE_NAME, property = "type")
public sealed interface FromWorker {
    /** Answers Prepare. */
    record Prepared(LoadPlan plan) implements FromWorker {}

    /** Answers Load. The worker takes {@code capacity} requests at a time. */
    record Ready(int capacity, int maxModelLen) implements FromWorker {}

    /** Answers Prepare or Load. */
    record LoadFailed(String message) implements FromWorker {}

    /** Opens an answer. {@code abort} ends it, in its own dialect, if the worker dies. */
    record Head(long requestId, int status, Map<String, String> headers, byte[] abort) implements FromWorker {}

    /** Part of an answer's body. */
    record Chunk(long requestId, byte[] data) implements FromWorker {}

    /** Comes exactly once for each Submit, cancelled or not. */
    record End(long requestId, int numPromptTokens, int numCachedTokens, int numGeneratedTokens)
            implements FromWorker {}

    /** The engine's load, a few times a second. */
    record Heartbeat(
            long numSteps, int numRunning, int numWaiting, int numUsedBlocks, int numBlocks, long numPreemptions)
            implements FromWorker {}
}
