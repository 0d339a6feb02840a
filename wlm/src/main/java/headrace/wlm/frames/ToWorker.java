package headrace.wlm.frames;

import com.fasterxml.jackson.annotation.JsonTypeInfo;
import java.util.List;
import java.util.Map;

/** The messages that a worker receives. */
@JsonTypeInfo(use = JsonTypeInfo.Id.SIMPLE_NAME, property = "type")
public sealed interface ToWorker {
    int PROTOCOL_VERSION = 9;

    /** Asks a short-lived process for the plans. serving.properties overrides only {@code defaults}. */
    record Prepare(
            int protocolVersion,
            String modelName,
            String url,
            List<Setting> defaults,
            List<Setting> overrides,
            int numModels)
            implements ToWorker {}

    /**
     * A worker's first frame. {@code numWorkers} is the model's maximum, and {@code place} this worker's index.
     * {@code maxModelLen} is the running workers' context length, or null. {@code grantedBytes} is what other models
     * leave of the main memory, or null if there are none.
     */
    record Load(
            int protocolVersion,
            String modelName,
            String modelVersion,
            ModelPlan plan,
            Device device,
            int numWorkers,
            int place,
            Integer maxModelLen,
            Long grantedBytes)
            implements ToWorker {}

    /**
     * An HTTP request, with the seed, id and time that its answer will use, and its replay log if it is resumed.
     * {@code history} is what was kept of the response that it continues, if any.
     */
    record Submit(
            long requestId,
            String route,
            String query,
            Map<String, String> headers,
            byte[] body,
            long seed,
            String answerId,
            long receivedMillis,
            byte[] progress,
            String keyName,
            byte[] history)
            implements ToWorker {
        public Submit withProgress(byte[] all) {
            return new Submit(
                    requestId, route, query, headers, body, seed, answerId, receivedMillis, all, keyName, history);
        }
    }

    /** Requests to be run together. */
    record Batch(List<Submit> submits) implements ToWorker {}

    /** Does nothing if the request has ended. */
    record Cancel(long requestId) implements ToWorker {}

    /**
     * May go to a full worker, but only after AdapterChanged has answered the last change. {@code src} is the adapter's
     * folder, and {@code options} are the management request's other parameters, which only a handler reads.
     */
    record ChangeAdapter(Action action, String name, String src, Map<String, String> options) implements ToWorker {}

    /** Only for a worker that reports {@code cacheBytes}. Its KV cache must not grow past this size. */
    record LimitCache(long numBytes) implements ToWorker {}

    /** What to do with a LoRA adapter. */
    enum Action {
        REGISTER,
        UPDATE,
        UNREGISTER
    }
}
