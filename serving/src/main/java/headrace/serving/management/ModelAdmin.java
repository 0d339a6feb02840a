package headrace.serving.management;

import ch.qos.logback.classic.Level;
import ch.qos.logback.classic.Logger;
import headrace.serving.http.AccessControl;
import headrace.serving.http.ApiError;
import headrace.serving.http.ServerConfig;
import headrace.wlm.LoadException;
import headrace.wlm.Model;
import headrace.wlm.ModelSource;
import headrace.wlm.Registry;
import headrace.wlm.WorkerGroup;
import headrace.wlm.WorkerGroup.Limits;
import headrace.wlm.frames.Setting;
import io.vertx.core.Future;
import io.vertx.core.json.JsonObject;
import io.vertx.ext.web.RoutingContext;
import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.TimeUnit;
import org.slf4j.LoggerFactory;

/** Loads, scales and unloads models, for the management routes and the gateway. */
public final class ModelAdmin {
    private static final Logger LOG = (Logger) LoggerFactory.getLogger("headrace");
    private static final List<String> NUMERIC_SETTINGS =
            List.of("batch_size", "max_batch_delay", "max_idle_time", "job_queue_size", "min_worker", "max_worker");
    private static final int MAX_WORKERS = 1024;
    private static final int DRAIN_SECONDS = 10;

    private final ServerConfig config;
    private final Registry registry;
    private final AccessControl access;

    public ModelAdmin(ServerConfig config, Registry registry, AccessControl access) {
        this.config = config;
        this.registry = registry;
        this.access = access;
    }

    public void register(RoutingContext context, RequestParams given) {
        List<Setting> explicit = new ArrayList<>();
        for (String key : NUMERIC_SETTINGS) {
            given.number(key).ifPresent(value -> explicit.add(new Setting(key, value.toString(), "POST /models")));
        }
        for (String key : List.of("engine", "device")) {
            given.text(key).ifPresent(value -> explicit.add(new Setting(key, value, "POST /models")));
        }
        String url = given.required("url");
        access.checkSource(url);
        String name = given.text("model_name").orElse(null);
        ModelSource source = source(url, name, given.text("model_version").orElse(null), explicit);
        Future<Void> loaded = load(source);
        String status = "Model \"" + source.name() + "\" ";
        if (given.text("synchronous").filter("false"::equalsIgnoreCase).isPresent()) {
            context.response().setStatusCode(202);
            sendStatus(context, Future.succeededFuture(status + "registration scheduled."));
        } else {
            sendStatus(context, loaded.map(status + "registered."));
        }
    }

    public void resize(RoutingContext context, RequestParams given) {
        sendStatus(context, scale(chosen(context, given), given));
    }

    public void unregister(RoutingContext context, RequestParams given) {
        sendStatus(context, unload(chosen(context, given)));
    }

    public void setLogLevel(RoutingContext context, RequestParams given) {
        LOG.setLevel(given.text("level").map(name -> Level.toLevel(name, null)).orElseThrow(() ->
                ApiError.BAD_REQUEST.because("Parameter level must be debug, info, warn or error.")));
        sendStatus(context, Future.succeededFuture("OK"));
    }

    ModelSource source(String url, String name, String version, List<Setting> explicit) {
        try {
            return config.source(url, name, version, explicit);
        } catch (LoadException e) {
            throw ApiError.BAD_REQUEST.because(e.getMessage());
        }
    }

    Future<Void> load(ModelSource source) {
        if (registry.exactly(source).isPresent()) {
            throw ApiError.CONFLICT.because("Model \"" + source.name() + "\" is already registered.");
        }
        return registry.load(source)
                .onFailure(error -> LOG.error("{} is not served: {}", source.label(), error.getMessage()))
                .recover(ModelAdmin::toApiError);
    }

    Future<String> scale(List<Model> models, RequestParams given) {
        checkReady(models);
        Map<Model, Map<WorkerGroup, Limits>> changes = new LinkedHashMap<>();
        models.forEach(model -> changes.put(model, limits(model, given)));
        Limits shown = changes.get(models.get(0)).values().iterator().next();
        return Future.all(models.stream().map(model -> model.scale(changes.get(model))).toList())
                .map("Workflow \"%s\" worker scaled. New Worker configuration min workers:%d max workers:%d"
                        .formatted(models.get(0).name(), shown.min(), shown.max()))
                .recover(ModelAdmin::toApiError);
    }

    /** Waits a while for the memory to be freed, since the caller may be making room for another model. */
    Future<String> unload(List<Model> models) {
        return Future.all(models.stream().map(registry::unload).toList())
                .timeout(DRAIN_SECONDS, TimeUnit.SECONDS)
                .otherwiseEmpty()
                .map("Model or workflow \"" + models.get(0).name() + "\" unregistered");
    }

    /** A path with no version means all versions, or with {@code unversioned=true} only the one that has none. */
    private List<Model> chosen(RoutingContext context, RequestParams given) {
        boolean isUnversioned = given.text("unversioned").filter("true"::equalsIgnoreCase).isPresent();
        List<Model> models = ModelQueries.named(context, registry).stream()
                .filter(model -> !isUnversioned || model.source().version() == null).toList();
        if (models.isEmpty()) {
            throw ApiError.NO_MODEL.because("Every model of that name has a version.");
        }
        return models;
    }

    static void checkReady(List<Model> models) {
        if (!models.stream().allMatch(Model::canAnswer)) {
            throw ApiError.UNAVAILABLE.because("The model is not ready.");
        }
    }

    /** If only one of min_worker and max_worker is given, the other moves just enough to keep min <= max. */
    private static Map<WorkerGroup, Limits> limits(Model model, RequestParams given) {
        Optional<Integer> min = given.number("min_worker");
        Optional<Integer> max = given.number("max_worker");
        if (min.isEmpty() && max.isEmpty()) {
            throw ApiError.BAD_REQUEST.because("Parameter min_worker or max_worker is required.");
        }
        Map<WorkerGroup, Limits> limits = new LinkedHashMap<>();
        for (WorkerGroup group : model.groups()) {
            int newMax = max.orElse(Math.max(group.limits().max(), min.orElse(0)));
            int newMin = min.orElse(Math.min(group.limits().min(), newMax));
            if (newMax < Math.max(1, newMin) || newMax > MAX_WORKERS) {
                throw ApiError.BAD_REQUEST.because(
                        "max_worker must be 1 to " + MAX_WORKERS + ", and min_worker or more.");
            }
            if (given.text("device").map(group.device()::isNamed).orElse(true)) {
                limits.put(group, new Limits(newMin, newMax));
            }
        }
        if (limits.isEmpty()) {
            throw ApiError.BAD_REQUEST.because("The model is not on that device.");
        }
        return limits;
    }

    private static <T> Future<T> toApiError(Throwable error) {
        ApiError apiError = switch (((LoadException) error).kind()) {
            case MISSING -> ApiError.NO_MODEL;
            case MEMORY -> ApiError.NO_MEMORY;
            case OTHER -> ApiError.INTERNAL;
        };
        return Future.failedFuture(apiError.because(error.getMessage()));
    }

    private static void sendStatus(RoutingContext context, Future<String> status) {
        status.onSuccess(text -> context.json(JsonObject.of("status", text))).onFailure(context::fail);
    }
}
