package headrace.wlm;

/** A model's load now, with its totals since the server started. */
public record ModelStats(
        int numQueued,
        int numSubmitted,
        int numWorkers,
        long numRunningSequences,
        long numUsedBlocks,
        long numBlocks,
        long numPreemptions,
        long numRestarts,
        long numPromptTokens,
        long numCachedTokens,
        long numGeneratedTokens) {}
