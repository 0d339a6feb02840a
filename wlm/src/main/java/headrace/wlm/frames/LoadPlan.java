package headrace.wlm.frames;

/** What preparation decided about a model. The frontend only hands it on to the workers. */
public record LoadPlan(String weightsDir, String backend, int numThreads, long memoryBytes, double cacheShare) {}
