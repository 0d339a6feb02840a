package headrace.serving.management;

import headrace.serving.http.AccessControl;
import headrace.serving.http.ApiError;
import headrace.wlm.Adapters;
import headrace.wlm.Model;
import headrace.wlm.Registry;
import io.vertx.core.Future;
import io.vertx.core.json.JsonObject;
import io.vertx.ext.web.RoutingContext;
import java.util.Collection;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.function.Function;

/** Serves DJL's LoRA adapter routes. A change applies to every model version that the path names. */
public final class AdapterRoutes {
    private static final String ALIAS_HEADER = "x-amzn-sagemaker-adapter-alias";

    private final Registry registry;
    private final AccessControl access;

    public AdapterRoutes(Registry registry, AccessControl access) {
        this.access = access;
        this.registry = registry;
    }

    public void list(RoutingContext context) {
        Collection<Map<String, String>> registered = named(context).get(0).registered().values();
        ModelQueries.sendPage(context, "adapters", registered.stream().map(AdapterRoutes::entry).toList());
    }

    public void describe(RoutingContext context) {
        Map<String, String> found = named(context).get(0).registered().get(context.pathParam("adapter"));
        if (found == null) {
            throw ApiError.NO_MODEL.because("There is no adapter " + context.pathParam("adapter") + ".");
        }
        context.json(entry(found));
    }

    public void register(RoutingContext context, RequestParams given) {
        List<Adapters> all = named(context);
        String name = given.required("name");
        Map<String, String> parameters = parameters(context, given, name);
        given.required("src");
        if (!isSet(parameters, "preload", true) && isSet(parameters, "pin", false)) {
            throw ApiError.BAD_REQUEST.because("An adapter cannot be pinned without preload.");
        }
        apply(context, all, parameters, "registered", adapters -> adapters.register(name, parameters));
    }

    public void update(RoutingContext context, RequestParams given) {
        String name = context.pathParam("adapter");
        Map<String, String> parameters = parameters(context, given, name);
        apply(context, named(context), parameters, "updated", adapters -> adapters.update(name, parameters));
    }

    public void unregister(RoutingContext context, RequestParams given) {
        String name = context.pathParam("adapter");
        Map<String, String> parameters = parameters(context, given, name);
        apply(context, named(context), parameters, "unregistered", adapters -> adapters.unregister(name, parameters));
    }

    /** The adapters of each model version that the path names. */
    private List<Adapters> named(RoutingContext context) {
        List<Model> models = context.pathParam("model") != null
                ? ModelQueries.named(context, registry)
                : registry.find(registry.defaultName().orElseThrow(() -> ApiError.BAD_REQUEST.because(
                        "Use /models/MODEL/adapters. " + ApiError.knownModels(registry.names()))));
        ModelAdmin.checkReady(models);
        return models.stream().map(model -> model.adapters().orElseThrow(() ->
                ApiError.BAD_REQUEST.because("LoRA is not enabled. Set option.enable_lora=true."))).toList();
    }

    private Map<String, String> parameters(RoutingContext context, RequestParams given, String name) {
        if (!name.matches("[^\\p{Cntrl}]{1,256}")) {
            throw ApiError.BAD_REQUEST.because("An adapter's name is one line of at most 256 characters.");
        }
        given.text("src").ifPresent(access::checkSource);
        given.text("src").ifPresent(source -> access.checkAdapter(context, source));
        named(context).stream().map(adapters -> adapters.registered().get(name)).filter(Objects::nonNull)
                .forEach(registered -> access.checkAdapter(context, registered.get("src")));
        Map<String, String> parameters = given.all();
        parameters.put("name", name);
        parameters.computeIfAbsent("alias", ignored -> context.request().getHeader(ALIAS_HEADER));
        return parameters;
    }

    private static void apply(RoutingContext context, List<Adapters> all, Map<String, String> parameters,
            String verb, Function<Adapters, Future<String>> change) {
        String fallback = "Adapter " + parameters.getOrDefault("alias", parameters.get("name")) + " " + verb;
        Future.join(all.stream().map(change).toList())
                .map(messages -> messages.<String>resultAt(0))
                .onSuccess(message -> context.json(JsonObject.of("status", message.isEmpty() ? fallback : message)))
                .onFailure(error -> ApiError.of(((Adapters.Refused) error).status()).send(context, error.getMessage()));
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
