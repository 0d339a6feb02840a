package headrace.wlm.frames;

/**
 * Main memory: for all models' workers together, about what one of this model's takes without its KV cache, and the
 * smallest cache that it should start with. All are 0 for workers that the frontend does not start itself.
 */
public record MemoryPlan(long budgetBytes, long workerBytes, long cacheBytes) {}
