package headrace.serving;

import headrace.wlm.Adapters;
import headrace.wlm.Model;
import headrace.wlm.Registry;
import io.vertx.core.Future;
import io.vertx.core.json.JsonObject;
import io.vertx.ext.web.RoutingContext;
import java.util.Collection;
import java.util.List;
import java.util.Map;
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
        Collection<Map<String, String>> registered = named(context).get(0).registered().values();
        Listing.sendPage(context, "adapters", registered.stream().map(AdapterRoutes::entry).toList());
    }

    void describe(RoutingContext context) {
        Map<String, String> found = named(context).get(0).registered().get(context.pathParam("adapter"));
        if (found == null) {
            throw Refusal.NO_MODEL.because("There is no adapter " + context.pathParam("adapter") + ".");
        }
        context.json(entry(found));
    }

    void register(RoutingContext context, Parameters given) {
        List<Adapters> all = named(context);
        Map<String, String> parameters = parameters(context, given, given.required("name"));
        given.required("src");
        if (!isSet(parameters, "preload", true) && isSet(parameters, "pin", false)) {
            throw Refusal.BAD_REQUEST.because("An adapter cannot be pinned without preload.");
        }
        answer(context, all, parameters, "registered", each -> each.register(parameters.get("name"), parameters));
    }

    void update(RoutingContext context, Parameters given) {
        Map<String, String> parameters = parameters(context, given, context.pathParam("adapter"));
        answer(context, named(context), parameters, "updated", each -> each.update(parameters.get("name"), parameters));
    }

    void unregister(RoutingContext context, Parameters given) {
        Map<String, String> parameters = parameters(context, given, context.pathParam("adapter"));
        String name = parameters.get("name");
        answer(context, named(context), parameters, "unregistered", each -> each.unregister(name, parameters));
    }

    /** Those of each version. */
    private List<Adapters> named(RoutingContext context) {
        List<Model> models = context.pathParam("model") != null
                ? Listing.named(context, registry)
                : registry.find(registry.defaultName().orElseThrow(() -> Refusal.BAD_REQUEST.because(
                        "Use /models/MODEL/adapters. " + Refusal.knownModels(registry.names()))));
        Management.checkReady(models);
        return models.stream().map(each -> each.adapters().orElseThrow(() ->
                Refusal.BAD_REQUEST.because("LoRA is not enabled. Set option.enable_lora=true."))).toList();
    }

    private Map<String, String> parameters(RoutingContext context, Parameters given, String name) {
        if (!name.matches("[^\\p{Cntrl}]{1,256}")) {
            throw Refusal.BAD_REQUEST.because("An adapter's name is one line of at most 256 characters.");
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
