package headrace.serving;

import static java.util.Comparator.comparing;

import headrace.wlm.Model;
import headrace.wlm.Registry;
import headrace.wlm.Worker;
import headrace.wlm.WorkerGroup;
import io.vertx.core.json.JsonObject;
import io.vertx.ext.web.RoutingContext;
import java.util.List;
import java.util.Objects;
import java.util.function.Consumer;

/** Answers the management routes that only read. */
final class Listing {
    private static final int PAGE_SIZE = 100;

    private final Registry registry;

    Listing(Registry registry) {
        this.registry = registry;
    }

    /** Calls {@code then} with the versions that the path names, or refuses the request if there are none. */
    static void withModels(RoutingContext context, Registry registry, Consumer<List<Model>> then) {
        String version = Objects.toString(context.pathParam("version"), "");
        String path = context.pathParam("model") + (version.isEmpty() ? "" : "/" + version);
        List<Model> models = registry.find(path);
        if (models.isEmpty()) {
            Refusal.NO_MODEL.send(context, Refusal.noSuchModel(path, registry.names()));
        } else {
            then.accept(models);
        }
    }

    static void sendPage(RoutingContext context, String key, List<JsonObject> all) {
        Parameters given = new Parameters(context, new byte[0]);
        int limit = given.number("limit").filter(each -> each > 0 && each < PAGE_SIZE).orElse(PAGE_SIZE);
        int first = given.number("next_page_token").orElse(0);
        List<JsonObject> page = all.stream().skip(first).limit(limit).toList();
        String next = first + limit < all.size() ? Integer.toString(first + limit) : null;
        context.json(withoutNulls(JsonObject.of("nextPageToken", next, key, page)));
    }

    void list(RoutingContext context) {
        sendPage(context, "models", registry.listed().sorted(comparing(Model::name)).map(Listing::summary).toList());
    }

    void describe(RoutingContext context) {
        withModels(context, registry, models -> context.json(models.stream()
                .map(model -> withoutNulls(JsonObject.of(
                        "workflowName", model.name(),
                        "version", model.source().version(),
                        "models", List.of(details(model)))))
                .toList()));
    }

    private static JsonObject summary(Model model) {
        return withoutNulls(JsonObject.of(
                "modelName", model.name(),
                "version", model.source().version(),
                "modelUrl", model.source().shownUrl(),
                "status", model.canAnswer() ? "READY" : Status.djlName(model.state())));
    }

    private JsonObject details(Model model) {
        JsonObject details = JsonObject.of("modelName", model.name(), "modelUrl", model.source().shownUrl());
        model.plan().ifPresent(plan -> details.put("batchSize", plan.batchSize())
                .put("maxBatchDelayMillis", plan.batchDelayMillis())
                .put("maxIdleSeconds", plan.idleSeconds())
                .put("queueSize", plan.queueSize()));
        return details.put("requestInQueue", model.numQueued())
                .put("status", Status.djlName(model.state()))
                .put("loadedAtStartup", registry.isFromStartup(model.name()))
                .put("workerGroups", model.groups().stream().map(Listing::details).toList());
    }

    private static JsonObject details(WorkerGroup group) {
        return JsonObject.of(
                "device", JsonObject.of("deviceType", group.device().kind(), "deviceId", group.device().firstId()),
                "minWorkers", group.limits().min(),
                "maxWorkers", group.limits().max(),
                "workers", group.workers().stream().map(Listing::details).toList());
    }

    private static JsonObject details(Worker worker) {
        return JsonObject.of("id", "" + worker.id(), "startTime", worker.startTime(), "status", worker.state());
    }

    private static JsonObject withoutNulls(JsonObject object) {
        object.getMap().values().removeIf(Objects::isNull);
        return object;
    }
}
