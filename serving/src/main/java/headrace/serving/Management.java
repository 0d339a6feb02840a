package headrace.serving;

import ch.qos.logback.classic.Level;
import ch.qos.logback.classic.Logger;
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
final class Management {
    private static final Logger LOG = (Logger) LoggerFactory.getLogger("headrace");
    private static final List<String> NUMBERS =
            List.of("batch_size", "max_batch_delay", "max_idle_time", "job_queue_size", "min_worker", "max_worker");
    private static final int MAX_WORKERS = 1024;
    private static final int DRAIN_SECONDS = 10;

    private final Launch launch;
    private final Registry registry;
    private final Access access;

    Management(Launch launch, Registry registry, Access access) {
        this.launch = launch;
        this.registry = registry;
        this.access = access;
    }

    void register(RoutingContext context, Parameters given) {
        List<Setting> own = new ArrayList<>();
        for (String key : NUMBERS) {
            given.number(key).ifPresent(value -> own.add(new Setting(key, value.toString(), "POST /models")));
        }
        for (String key : List.of("engine", "device")) {
            given.text(key).ifPresent(value -> own.add(new Setting(key, value, "POST /models")));
        }
        String url = given.required("url");
        access.checkSource(url);
        ModelSource source =
                source(url, given.text("model_name").orElse(null), given.text("model_version").orElse(null), own);
        Future<Void> loaded = load(source);
        String status = "Model \"" + source.name() + "\" ";
        if (given.text("synchronous").filter("false"::equalsIgnoreCase).isPresent()) {
            context.response().setStatusCode(202);
            answer(context, Future.succeededFuture(status + "registration scheduled."));
        } else {
            answer(context, loaded.map(status + "registered."));
        }
    }

    void resize(RoutingContext context, Parameters given) {
        answer(context, scale(Listing.named(context, registry), given));
    }

    void unregister(RoutingContext context, Parameters given) {
        answer(context, unload(Listing.named(context, registry)));
    }

    void setLogLevel(RoutingContext context, Parameters given) {
        LOG.setLevel(given.text("level").map(name -> Level.toLevel(name, null)).orElseThrow(() ->
                Refusal.BAD_REQUEST.because("Parameter level must be debug, info, warn or error.")));
        answer(context, Future.succeededFuture("OK"));
    }

    ModelSource source(String url, String name, String version, List<Setting> own) {
        try {
            return launch.source(url, name, version, own);
        } catch (LoadException e) {
            throw Refusal.BAD_REQUEST.because(e.getMessage());
        }
    }

    Future<Void> load(ModelSource source) {
        if (registry.exactly(source).isPresent()) {
            throw Refusal.CONFLICT.because("Model \"" + source.name() + "\" is already registered.");
        }
        return registry.load(source)
                .onFailure(error -> LOG.error("{} is not served: {}", source.label(), error.getMessage()))
                .recover(Management::refusal);
    }

    Future<String> scale(List<Model> models, Parameters given) {
        checkReady(models);
        Map<Model, Map<WorkerGroup, Limits>> changes = new LinkedHashMap<>();
        models.forEach(model -> changes.put(model, limits(model, given)));
        Limits shown = changes.get(models.get(0)).values().iterator().next();
        return Future.all(models.stream().map(each -> each.scale(changes.get(each))).toList())
                .map("Workflow \"%s\" worker scaled. New Worker configuration min workers:%d max workers:%d"
                        .formatted(models.get(0).name(), shown.min(), shown.max()))
                .recover(Management::refusal);
    }

    /** It waits a while for the memory to be free, since the caller may be making room. */
    Future<String> unload(List<Model> models) {
        return Future.all(models.stream().map(registry::unload).toList())
                .timeout(DRAIN_SECONDS, TimeUnit.SECONDS)
                .otherwiseEmpty()
                .map("Model or workflow \"" + models.get(0).name() + "\" unregistered");
    }

    static void checkReady(List<Model> models) {
        if (!models.stream().allMatch(Model::canAnswer)) {
            throw Refusal.UNAVAILABLE.because("The model is not ready.");
        }
    }

    /** A limit that is not given moves only as far as the other needs. */
    private static Map<WorkerGroup, Limits> limits(Model model, Parameters given) {
        Optional<Integer> min = given.number("min_worker");
        Optional<Integer> max = given.number("max_worker");
        if (min.isEmpty() && max.isEmpty()) {
            throw Refusal.BAD_REQUEST.because("Parameter min_worker or max_worker is required.");
        }
        Map<WorkerGroup, Limits> limits = new LinkedHashMap<>();
        for (WorkerGroup group : model.groups()) {
            int most = max.orElse(Math.max(group.limits().max(), min.orElse(0)));
            int least = min.orElse(Math.min(group.limits().min(), most));
            if (most < Math.max(1, least) || most > MAX_WORKERS) {
                throw Refusal.BAD_REQUEST.because(
                        "max_worker must be 1 to " + MAX_WORKERS + ", and min_worker or more.");
            }
            if (given.text("device").map(group.device()::isNamed).orElse(true)) {
                limits.put(group, new Limits(least, most));
            }
        }
        if (limits.isEmpty()) {
            throw Refusal.BAD_REQUEST.because("The model is not on that device.");
        }
        return limits;
    }

    private static <T> Future<T> refusal(Throwable error) {
        Refusal refusal = switch (((LoadException) error).kind()) {
            case MISSING -> Refusal.NO_MODEL;
            case MEMORY -> Refusal.NO_MEMORY;
            case OTHER -> Refusal.INTERNAL;
        };
        return Future.failedFuture(refusal.because(error.getMessage()));
    }

    private static void answer(RoutingContext context, Future<String> status) {
        status.onSuccess(text -> context.json(JsonObject.of("status", text))).onFailure(context::fail);
    }
}
