package headrace.wlm.frames;

import java.util.List;

/** What every worker of a model loads. The frontend only forwards it. */
public record ModelPlan(
        String modelDir,
        List<Setting> settings,
        long memoryBytes,
        int numModels,
        Integer numRanks,
        String workerAddress) {}
