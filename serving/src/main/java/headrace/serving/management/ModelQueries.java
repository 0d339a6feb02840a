package headrace.serving.management;

import static java.util.Comparator.comparing;

import headrace.serving.http.ApiError;
import headrace.wlm.Model;
import headrace.wlm.Registry;
import headrace.wlm.Worker;
import headrace.wlm.WorkerGroup;
import headrace.wlm.frames.FromWorker.Ready;
import io.vertx.core.json.JsonObject;
import io.vertx.ext.web.RoutingContext;
import java.util.List;
import java.util.Objects;
import java.util.Optional;

/** Serves the read-only management routes, which list and describe models. */
public final class ModelQueries {
    private static final int PAGE_SIZE = 100;

    private final Registry registry;

    public ModelQueries(Registry registry) {
        this.registry = registry;
    }

    /** The model versions that the request's path names. */
    static List<Model> named(RoutingContext context, Registry registry) {
        String version = Objects.toString(context.pathParam("version"), "");
        return find(registry, context.pathParam("model") + (version.isEmpty() ? "" : "/" + version));
    }

    /** Returns at least one model version, or throws NO_MODEL. */
    static List<Model> find(Registry registry, String path) {
        List<Model> models = registry.find(path);
        if (models.isEmpty()) {
            throw ApiError.NO_MODEL.because(ApiError.noSuchModel(path, registry.names()));
        }
        return models;
    }

    static String djlStatus(Model.State state) {
        return switch (state) {
            case LOADING -> "PENDING";
            case READY -> "Healthy";
            case RECOVERING -> "Unhealthy";
            case FAILED -> "FAILED";
        };
    }

    static void sendPage(RoutingContext context, String key, List<JsonObject> all) {
        RequestParams given = new RequestParams(context, new byte[0]);
        int limit = given.number("limit").filter(size -> size > 0 && size < PAGE_SIZE).orElse(PAGE_SIZE);
        int first = given.number("next_page_token").orElse(0);
        List<JsonObject> page = all.stream().skip(first).limit(limit).toList();
        String next = first + limit < all.size() ? Integer.toString(first + limit) : null;
        context.json(withoutNulls(JsonObject.of("nextPageToken", next, key, page)));
    }

    public void list(RoutingContext context) {
        sendPage(context, "models",
                registry.listed().sorted(comparing(Model::name)).map(ModelQueries::summary).toList());
    }

    public void describe(RoutingContext context) {
        context.json(named(context, registry).stream()
                .map(model -> withoutNulls(JsonObject.of(
                        "workflowName", model.name(),
                        "version", model.source().version(),
                        "models", List.of(details(model)))))
                .toList());
    }

    private static JsonObject summary(Model model) {
        return withoutNulls(JsonObject.of(
                "modelName", model.name(),
                "version", model.source().version(),
                "modelUrl", model.source().shownUrl(),
                "status", model.canAnswer() ? "READY" : djlStatus(model.state())));
    }

    JsonObject details(Model model) {
        JsonObject details = JsonObject.of("modelName", model.name(), "modelUrl", model.source().shownUrl());
        Optional.ofNullable(model.source().version()).ifPresent(version -> details.put("version", version));
        model.plan().ifPresent(plan -> details.put("batchSize", plan.batchSize())
                .put("maxBatchDelayMillis", plan.batchDelayMillis())
                .put("maxIdleSeconds", plan.idleSeconds())
                .put("queueSize", plan.queueSize()));
        return details.put("requestInQueue", model.numQueued())
                .put("status", djlStatus(model.state()))
                .put("loadedAtStartup", registry.isFromStartup(model.name()))
                .put("workerGroups", model.groups().stream().map(ModelQueries::details).toList());
    }

    private static JsonObject details(WorkerGroup group) {
        return JsonObject.of(
                "device", JsonObject.of("deviceType", group.device().kind(), "deviceId", group.device().firstId()),
                "minWorkers", group.limits().min(),
                "maxWorkers", group.limits().max(),
                "workers", group.workers().stream().map(ModelQueries::details).toList());
    }

    private static JsonObject details(Worker worker) {
        return JsonObject.of("id", "" + worker.id(), "startTime", worker.startTime(), "status", worker.state())
                .put("answers", worker.answers())
                .put("requests", worker.numJobs())
                .put("pid", worker.ready().map(Ready::pid).orElse(null))
                .put("node", worker.ready().map(Ready::node).orElse(null));
    }

    private static JsonObject withoutNulls(JsonObject object) {
        object.getMap().values().removeIf(Objects::isNull);
        return object;
    }
}
