package headrace.serving;

import headrace.wlm.Model;
import io.vertx.core.json.JsonObject;
import io.vertx.ext.web.RoutingContext;
import java.time.Instant;
import java.util.Map;

/** Answers the routes that describe the models. */
final class Status {
    private final Map<String, Model> models;
    private final long created = Instant.now().getEpochSecond();

    Status(Map<String, Model> models) {
        this.models = models;
    }

    void ping(RoutingContext context) {
        JsonObject body = new JsonObject();
        for (Model model : models.values()) {
            Model.State state = model.state();
            if (state == Model.State.LOADING || state == Model.State.FAILED) {
                context.response().setStatusCode(503);
            }
            body.put(model.name(), JsonObject.of("status", djlName(state)));
        }
        context.json(body);
    }

    void listModels(RoutingContext context) {
        context.json(JsonObject.of("object", "list", "data", models.values().stream().map(this::entry).toList()));
    }

    void describeModel(RoutingContext context) {
        Model model = models.get(context.pathParam("model"));
        if (model == null) {
            Refusal.NO_MODEL.send(context, Refusal.noSuchModel(context.pathParam("model"), models.keySet()));
        } else {
            context.json(entry(model));
        }
    }

    private JsonObject entry(Model model) {
        return JsonObject.of("id", model.name(), "object", "model", "created", created, "owned_by", "headrace")
                .put("max_model_len", model.maxModelLen().orElse(null));
    }

    private static String djlName(Model.State state) {
        return switch (state) {
            case LOADING -> "PENDING";
            case READY -> "Healthy";
            case RECOVERING -> "Unhealthy";
            case FAILED -> "FAILED";
        };
    }
}
