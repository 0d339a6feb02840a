package headrace.wlm.frames;

import com.fasterxml.jackson.annotation.JsonTypeInfo;
import headrace.wlm.settings.Setting;
import java.util.List;
import java.util.Map;

/** The messages that a worker receives. */
@JsonTypeInfo(use = JsonTypeInfo.Id.SIMPLE_NAME, property = "type")
public sealed interface ToWorker {
    int PROTOCOL_VERSION = 1;

    /** Asks a process of its own for the plan. {@code modelDir} is null for a model named by its Hub id. */
    record Prepare(int protocolVersion, String modelDir, List<Setting> settings, int numWorkers, int numModels)
            implements ToWorker {}

    /** A worker's first frame. */
    record Load(int protocolVersion, String modelName, List<Setting> settings, LoadPlan plan) implements ToWorker {}

    /** An HTTP request, with the randomness and the time that its answer will use. */
    record Submit(
            long requestId,
            String route,
            Map<String, String> query,
            Map<String, String> headers,
            byte[] body,
            long seed,
            String answerId,
            long created)
            implements ToWorker {}

    /** Does nothing if the request has ended. */
    record Cancel(long requestId) implements ToWorker {}
}
