package headrace.serving;

import headrace.wlm.Model;
import headrace.wlm.Registry;
import io.vertx.core.json.JsonObject;
import io.vertx.ext.web.RoutingContext;
import java.time.Instant;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import java.util.stream.Stream;

/** Answers the routes that tell a client about health and models: DJL's, TGI's, OpenAI's and KServe's. */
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

    void health(RoutingContext context) {
        if (isServing()) {
            context.end();
        } else {
            context.response().setStatusCode(503);
            context.json(JsonObject.of("error", "unhealthy", "error_type", "healthcheck"));
        }
    }

    void info(RoutingContext context) {
        Optional<String> name = Optional.ofNullable(context.queryParams().get("model_name"))
                .or(registry::defaultName)
                .or(() -> registry.names().stream().findFirst());
        Model model = name.flatMap(registry::pick).orElse(null);
        if (model == null) {
            Refusal.NO_MODEL.send(context, Refusal.noSuchModel(name.orElse(""), registry.names()));
        } else if (!model.canAnswer()) {
            Refusal.UNAVAILABLE.send(context, "The model is not ready.");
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

    void listModels(RoutingContext context) {
        context.json(JsonObject.of("object", "list", "data", entries().toList()));
    }

    void describeModel(RoutingContext context) {
        context.json(entries().filter(each -> each.getString("id").equals(context.pathParam("model"))).findFirst()
                .orElseGet(() -> entry(Listing.named(context, registry).get(0))));
    }

    void describeServerForKserve(RoutingContext context) {
        context.json(JsonObject.of("name", "headrace", "version", "2", "extensions", List.of("binary_tensor_data")));
    }

    void readyForKserve(RoutingContext context) {
        context.response().setStatusCode(isServing() ? 200 : NOT_READY).end();
    }

    void modelReadyForKserve(RoutingContext context) {
        boolean isReady = Listing.named(context, registry).stream().anyMatch(Model::hasWorker);
        context.response().setStatusCode(isReady ? 200 : NOT_READY).end();
    }

    /** A handler declares no tensors. */
    void describeModelForKserve(RoutingContext context) {
        List<Model> models = Listing.named(context, registry);
        context.json(JsonObject.of(
                "name", models.get(0).name(),
                "versions", models.stream().map(each -> each.source().version()).filter(Objects::nonNull).toList(),
                "platform", "python",
                "inputs", List.of(),
                "outputs", List.of()));
    }

    /** A model that is added later does not make the server unready while it loads. */
    private boolean isReady() {
        return registry.hasStarted()
                && (ignoresFailedModels || registry.listed().noneMatch(model -> model.state() == Model.State.FAILED));
    }

    /** A request would not have to wait for a lost worker's replacement. */
    private boolean isServing() {
        return isReady()
                && registry.listed().allMatch(model -> model.state() != Model.State.RECOVERING || model.hasWorker());
    }

    /** Each model, and then its adapters. */
    private Stream<JsonObject> entries() {
        return registry.names().stream().map(name -> registry.find(name).get(0)).flatMap(model -> Stream.concat(
                Stream.of(entry(model)),
                model.adapterNames().stream().map(id -> entry(model).put("id", id).put("parent", model.servedName()))));
    }

    private JsonObject entry(Model model) {
        return JsonObject.of("id", model.servedName(), "object", "model", "created", created, "owned_by", "headrace")
                .put("max_model_len", model.maxModelLen().orElse(null))
                .put("type", "model") // These three are Anthropic's.
                .put("display_name", model.servedName())
                .put("created_at", Instant.ofEpochSecond(created).toString());
    }
}
