package headrace.serving.management;

import headrace.serving.http.ApiError;
import headrace.wlm.Model;
import headrace.wlm.Registry;
import headrace.wlm.frames.PoolPlan;
import io.vertx.core.json.JsonObject;
import io.vertx.ext.web.RoutingContext;
import java.time.Instant;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import java.util.stream.Stream;

/** Serves the health checks and model descriptions of the DJL, TGI, OpenAI and KServe APIs. */
public final class HealthAndInfoRoutes {
    private static final int NOT_READY = 424;

    private final Registry registry;
    private final boolean ignoresFailedModels;
    private final long created = Instant.now().getEpochSecond();

    public HealthAndInfoRoutes(Registry registry, boolean ignoresFailedModels) {
        this.registry = registry;
        this.ignoresFailedModels = ignoresFailedModels;
    }

    public void ping(RoutingContext context) {
        JsonObject body = new JsonObject();
        registry.listed().forEach(model ->
                body.put(model.source().label(), JsonObject.of("status", ModelQueries.djlStatus(model.state()))));
        context.response().setStatusCode(isReady() ? 200 : 503);
        context.json(body);
    }

    public void health(RoutingContext context) {
        if (isServing()) {
            context.end();
        } else {
            context.response().setStatusCode(503);
            context.json(JsonObject.of("error", "unhealthy", "error_type", "healthcheck"));
        }
    }

    public void info(RoutingContext context) {
        Optional<String> name = Optional.ofNullable(context.queryParams().get("model_name"))
                .or(registry::defaultName)
                .or(() -> registry.names().stream().findFirst());
        Model model = name.flatMap(registry::pick).orElse(null);
        if (model == null) {
            ApiError.NO_MODEL.send(context, ApiError.noSuchModel(name.orElse(""), registry.names()));
        } else if (!model.canAnswer()) {
            ApiError.UNAVAILABLE.send(context, "The model is not ready.");
        } else {
            Map<String, Object> info = new LinkedHashMap<>(model.plan().orElseThrow().info());
            Integer total = model.maxModelLen().orElse(null);
            Object input = info.get("max_input_tokens");
            if (total != null && !(input instanceof Integer given && given < total)) {
                input = total - 1;
            }
            info.computeIfAbsent("model_id", ignored -> model.servedName());
            context.json(new JsonObject(info)
                    .put("max_input_tokens", input)
                    .put("max_input_length", input)
                    .put("max_total_tokens", total));
        }
    }

    public void listModels(RoutingContext context) {
        context.json(JsonObject.of("object", "list", "data", entries().toList()));
    }

    public void describeModel(RoutingContext context) {
        context.json(entries().filter(entry -> entry.getString("id").equals(context.pathParam("model"))).findFirst()
                .orElseGet(() -> entry(ModelQueries.named(context, registry).get(0))));
    }

    public void describeServerForKserve(RoutingContext context) {
        context.json(JsonObject.of("name", "headrace", "version", "2", "extensions", List.of("binary_tensor_data")));
    }

    public void readyForKserve(RoutingContext context) {
        context.response().setStatusCode(isServing() ? 200 : NOT_READY).end();
    }

    public void modelReadyForKserve(RoutingContext context) {
        boolean isReady = ModelQueries.named(context, registry).stream().anyMatch(Model::hasWorker);
        context.response().setStatusCode(isReady ? 200 : NOT_READY).end();
    }

    /** A handler declares no tensors. */
    public void describeModelForKserve(RoutingContext context) {
        List<Model> models = ModelQueries.named(context, registry);
        context.json(JsonObject.of(
                "name", models.get(0).name(),
                "versions", models.stream().map(model -> model.source().version()).filter(Objects::nonNull).toList(),
                "platform", "python",
                "inputs", List.of(),
                "outputs", List.of()));
    }

    /** A model that is added later does not make the server unready while it loads. */
    private boolean isReady() {
        return registry.hasStarted() && (ignoresFailedModels || !registry.hasFailed());
    }

    /** True if the server is ready and no request would have to wait for a crashed worker's replacement. */
    private boolean isServing() {
        return isReady()
                && registry.listed().allMatch(model -> model.state() != Model.State.RECOVERING || model.hasWorker());
    }

    /** The entries of /v1/models: each model, followed by its LoRA adapters. */
    private Stream<JsonObject> entries() {
        return registry.names().stream().map(name -> registry.find(name).get(0)).flatMap(model -> Stream.concat(
                Stream.of(entry(model)),
                model.adapterNames().stream().map(id -> entry(model).put("id", id).put("parent", model.servedName()))));
    }

    private JsonObject entry(Model model) {
        return JsonObject.of("id", model.servedName(), "object", "model", "created", created, "owned_by", "headrace")
                .put("max_model_len", model.maxModelLen().orElse(null))
                .put("chats", model.plan().filter(PoolPlan::chats).isPresent() && model.state() != Model.State.FAILED)
                .put("type", "model") // These three are Anthropic's.
                .put("display_name", model.servedName())
                .put("created_at", Instant.ofEpochSecond(created).toString());
    }
}
