package headrace.wlm.frames;

import java.util.List;
import java.util.Map;

/** The settings of a model that the frontend acts on. The numbers of workers are for each device. */
public record PoolPlan(
        String python,
        Map<String, String> environment,
        List<Device> devices,
        int minWorkers,
        int maxWorkers,
        int queueSize,
        Integer maxRequests,
        int batchSize,
        int batchDelayMillis,
        int idleSeconds,
        int predictSeconds,
        int loadSeconds,
        int retryThreshold,
        String servedName,
        List<String> aliases,
        Map<String, String> adapters,
        List<String> routes,
        boolean speaksTgi,
        Map<String, Object> info,
        boolean chats,
        MemoryPlan memory) {}
