package headrace.serving;

import headrace.wlm.Model;
import headrace.wlm.Registry;
import io.vertx.core.json.JsonObject;
import io.vertx.ext.web.RoutingContext;
import java.time.Instant;
import java.util.List;
import java.util.Objects;

/** Answers the routes that tell a client about health and models: DJL's, OpenAI's and KServe's. */
final class Status {
    private static final int NOT_READY = 424;

    private final Registry registry;
    private final boolean ignoresFailedModels;
    private final long created = Instant.now().getEpochSecond();

    Status(Registry registry, boolean ignoresFailedModels) {
        this.registry = registry;
        this.ignoresFailedModels = ignoresFailedModels;
    }

    static String djlName(Model.State state) {
        return switch (state) {
            case LOADING -> "PENDING";
            case READY -> "Healthy";
            case RECOVERING -> "Unhealthy";
            case FAILED -> "FAILED";
        };
    }

    void ping(RoutingContext context) {
        JsonObject body = new JsonObject();
        registry.listed().forEach(model ->
                body.put(model.source().label(), JsonObject.of("status", djlName(model.state()))));
        context.response().setStatusCode(isReady() ? 200 : 503);
        context.json(body);
    }

    void listModels(RoutingContext context) {
        List<JsonObject> data = registry.names().stream().map(name -> entry(registry.find(name).get(0))).toList();
        context.json(JsonObject.of("object", "list", "data", data));
    }

    void describeModel(RoutingContext context) {
        Listing.withModels(context, registry, models -> context.json(entry(models.get(0))));
    }

    void describeServerForKserve(RoutingContext context) {
        context.json(JsonObject.of("name", "headrace", "version", "2", "extensions", List.of("binary_tensor_data")));
    }

    void readyForKserve(RoutingContext context) {
        context.response().setStatusCode(isReady() ? 200 : NOT_READY).end();
    }

    void modelReadyForKserve(RoutingContext context) {
        Listing.withModels(context, registry, models ->
                context.response().setStatusCode(models.stream().anyMatch(Model::canAnswer) ? 200 : NOT_READY).end());
    }

    /** A handler declares no tensors. */
    void describeModelForKserve(RoutingContext context) {
        Listing.withModels(context, registry, models -> context.json(JsonObject.of(
                "name", models.get(0).name(),
                "versions", models.stream().map(each -> each.source().version()).filter(Objects::nonNull).toList(),
                "platform", "python",
                "inputs", List.of(),
                "outputs", List.of())));
    }

    /** A model that is added later does not make the server unready while it loads. */
    private boolean isReady() {
        return registry.hasStarted()
                && (ignoresFailedModels || registry.listed().noneMatch(model -> model.state() == Model.State.FAILED));
    }

    private JsonObject entry(Model model) {
        return JsonObject.of("id", model.servedName(), "object", "model", "created", created, "owned_by", "headrace")
                .put("max_model_len", model.maxModelLen().orElse(null));
    }
}
