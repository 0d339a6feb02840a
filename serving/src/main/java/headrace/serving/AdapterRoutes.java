package headrace.serving;

import headrace.wlm.Adapters;
import headrace.wlm.Model;
import headrace.wlm.Registry;
import io.vertx.core.Future;
import io.vertx.core.json.JsonObject;
import io.vertx.ext.web.RoutingContext;
import java.util.List;
import java.util.Map;
import java.util.function.Consumer;
import java.util.function.Function;

/** Answers DJL's routes for adapters. A change is made to every version that the path names. */
final class AdapterRoutes {
    private static final String ALIAS = "x-amzn-sagemaker-adapter-alias";

    private final Registry registry;
    private final Access access;

    AdapterRoutes(Registry registry, Access access) {
        this.access = access;
        this.registry = registry;
    }

    void list(RoutingContext context) {
        withAdapters(context, all -> Listing.sendPage(
                context, "adapters", all.get(0).registered().values().stream().map(AdapterRoutes::entry).toList()));
    }

    void describe(RoutingContext context) {
        withAdapters(context, all -> {
            Map<String, String> found = all.get(0).registered().get(context.pathParam("adapter"));
            if (found == null) {
                Refusal.NO_MODEL.send(context, "There is no adapter " + context.pathParam("adapter") + ".");
            } else {
                context.json(entry(found));
            }
        });
    }

    void register(RoutingContext context, Parameters given) {
        withAdapters(context, all -> {
            Map<String, String> parameters = parameters(context, given, given.required("name"));
            given.required("src");
            if (!isSet(parameters, "preload", true) && isSet(parameters, "pin", false)) {
                throw new Parameters.Invalid("An adapter cannot be pinned without preload.");
            }
            answer(context, all, parameters, "registered", each -> each.register(parameters.get("name"), parameters));
        });
    }

    void update(RoutingContext context, Parameters given) {
        Map<String, String> parameters = parameters(context, given, context.pathParam("adapter"));
        withAdapters(context, all ->
                answer(context, all, parameters, "updated", each -> each.update(parameters.get("name"), parameters)));
    }

    void unregister(RoutingContext context, Parameters given) {
        Map<String, String> parameters = parameters(context, given, context.pathParam("adapter"));
        withAdapters(context, all -> answer(
                context, all, parameters, "unregistered", each -> each.unregister(parameters.get("name"), parameters)));
    }

    private void withAdapters(RoutingContext context, Consumer<List<Adapters>> then) {
        Consumer<List<Model>> check = models -> {
            if (!models.stream().allMatch(Model::canAnswer)) {
                Refusal.UNAVAILABLE.send(context, "The model is not ready.");
            } else if (models.stream().anyMatch(each -> each.adapters().isEmpty())) {
                Refusal.BAD_REQUEST.send(context, "LoRA is not enabled. Set option.enable_lora=true.");
            } else {
                then.accept(models.stream().map(each -> each.adapters().orElseThrow()).toList());
            }
        };
        if (context.pathParam("model") != null) {
            Listing.withModels(context, registry, check);
        } else {
            check.accept(registry.find(registry.defaultName().orElseThrow(() -> new Parameters.Invalid(
                    "Use /models/MODEL/adapters. " + Refusal.knownModels(registry.names())))));
        }
    }

    private Map<String, String> parameters(RoutingContext context, Parameters given, String name) {
        if (!name.matches("[^\\p{Cntrl}]{1,256}")) {
            throw new Parameters.Invalid("An adapter's name is one line of at most 256 characters.");
        }
        given.text("src").ifPresent(access::checkSource);
        Map<String, String> parameters = given.all();
        parameters.put("name", name);
        parameters.computeIfAbsent("alias", ignored -> context.request().getHeader(ALIAS));
        return parameters;
    }

    private static void answer(RoutingContext context, List<Adapters> all, Map<String, String> parameters,
            String verb, Function<Adapters, Future<String>> change) {
        String usual = "Adapter " + parameters.getOrDefault("alias", parameters.get("name")) + " " + verb;
        Future.join(all.stream().map(change).toList())
                .map(messages -> messages.<String>resultAt(0))
                .onSuccess(message -> context.json(JsonObject.of("status", message.isEmpty() ? usual : message)))
                .onFailure(error -> Refusal.of(((Adapters.Refused) error).status()).send(context, error.getMessage()));
    }

    private static JsonObject entry(Map<String, String> parameters) {
        return JsonObject.of("name", parameters.get("name"), "src", parameters.get("src"))
                .put("preload", isSet(parameters, "preload", true))
                .put("pin", isSet(parameters, "pin", false));
    }

    private static boolean isSet(Map<String, String> parameters, String name, boolean byDefault) {
        return parameters.containsKey(name) ? Boolean.parseBoolean(parameters.get(name)) : byDefault;
    }
}
