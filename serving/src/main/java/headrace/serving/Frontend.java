package headrace.serving;

import headrace.serving.http.ClientLimits;
import headrace.serving.http.HeapWatcher;
import headrace.serving.http.HttpListener;
import headrace.serving.http.RequestFilter;
import headrace.serving.http.ServerConfig;
import headrace.serving.management.PythonGateway;
import headrace.serving.telemetry.LogLayout;
import headrace.serving.telemetry.Telemetry;
import headrace.wlm.Clock;
import headrace.wlm.Host;
import headrace.wlm.Model;
import headrace.wlm.ModelSource;
import headrace.wlm.ModelStore;
import headrace.wlm.Registry;
import headrace.wlm.WorkerProcess;
import io.vertx.core.Future;
import io.vertx.core.Promise;
import io.vertx.core.VerticleBase;
import java.net.URLEncoder;
import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import java.util.List;
import java.util.Optional;
import java.util.concurrent.TimeUnit;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Opens the ports, then loads the models. Every object made here runs on one event loop, so none needs a lock. */
final class Frontend extends VerticleBase {
    private static final Logger LOG = LoggerFactory.getLogger(Frontend.class);
    private static final int FAIL_FAST_EXIT_CODE = 137;
    private static final int POLL_MILLIS = 50;

    private final ServerConfig config;
    private Registry registry;
    private ClientLimits clients;
    private Telemetry telemetry;
    private RequestFilter requestFilter;
    private Routes routes;
    private Future<?> ready;

    Frontend(ServerConfig config) {
        this.config = config;
    }

    @Override
    public Future<?> start() {
        Clock clock = Clock.of(vertx);
        registry = new Registry(new Host(WorkerProcess.launcher(vertx), clock, config.python()), this::onFailedModel);
        Optional<ModelStore> store = Optional.ofNullable(config.store()).map(folder ->
                new ModelStore(Path.of(folder), registry, clock, url -> config.source(url, null, null, List.of())));
        List<ModelSource> stored = store.map(ModelStore::open).orElse(List.of());
        boolean fallsBack = config.models().isEmpty() && stored.isEmpty() && config.fallback() != null;
        List<ModelSource> named = fallsBack ? List.of(config.fallback()) : config.models();
        HeapWatcher.watch(vertx);
        clients = new ClientLimits(vertx, config);
        telemetry = new Telemetry(config.reports(), registry);
        requestFilter = new RequestFilter(config, clients, telemetry);
        routes = new Routes(vertx, config, registry, requestFilter, telemetry);
        Future<?> management = config.sharesAddress()
                ? Future.succeededFuture()
                : HttpListener.open(vertx, config.management(), config.tls(), routes.create(false, true), clients)
                        .onSuccess(url -> LOG.info("Management is on {}", url));
        return management
                .compose(ignored -> HttpListener.open(
                        vertx, config.inference(), config.tls(), routes.create(true, config.sharesAddress()), clients))
                .map(url -> {
                    LOG.info("Listening on {}", url);
                    ready = registry.loadAtStartup(named, stored).map(ignored -> {
                        store.ifPresent(models -> models.watch(vertx));
                        announce(url);
                        return url;
                    });
                    return url;
                });
    }

    /** Completes when every start-up model is ready. Call this only after the verticle has started. */
    Future<?> ready() {
        return ready;
    }

    @Override
    public Future<?> stop() {
        return registry.stop().eventually(telemetry::stop);
    }

    /** Refuses new requests, and completes when open requests have ended or the grace period is over. Thread-safe. */
    Future<Void> drain() {
        Promise<Void> drained = Promise.promise();
        context.runOnContext(ignored -> {
            requestFilter.close();
            long seconds = registry.hasStarted() ? config.graceSeconds() : 0;
            long deadline = System.nanoTime() + TimeUnit.SECONDS.toNanos(seconds);
            LOG.info("Shutting down. Open requests have {} s", seconds);
            vertx.setPeriodic(1, POLL_MILLIS, timer -> {
                if (clients.areIdle() || System.nanoTime() > deadline) {
                    vertx.cancelTimer(timer);
                    registry.stop().onComplete(stopped -> drained.complete()); // Fails the remaining requests.
                }
            });
        });
        return drained.future();
    }

    private void announce(String url) {
        if (config.gatewaySecret() != null) {
            new PythonGateway(context, config, registry, routes.admin()).open(url);
        } else {
            String console = url.startsWith("unix:") ? "" : "  The console is at " + url + "/console/\n\n";
            String banner = "\nHeadrace is serving at " + url + "\n\n" + example(url) + console;
            System.out.print(LogLayout.notice("INFO", banner));
        }
    }

    private void onFailedModel() {
        if (config.failsFast()) {
            new Thread(() -> Main.exit(FAIL_FAST_EXIT_CODE)).start(); // Exiting waits for the event loop.
        }
    }

    private String example(String url) {
        Optional<Model> first = registry.listed().filter(Model::canAnswer).findFirst();
        if (first.isEmpty()) {
            String where = config.store() == null ? "" : "put a model's directory into " + config.store() + ", or ";
            return "  It has no models: %sPOST /models?url=MODEL%n%n".formatted(where);
        }
        String name = URLEncoder.encode(first.get().name(), StandardCharsets.UTF_8).replace("+", "%20");
        boolean transcribes = first.get().plan().stream()
                .anyMatch(plan -> plan.routes().contains("/v1/audio/translations"));
        return String.format(
                transcribes
                        ? "  curl %s%s -F file=@talk.mp3%n%n"
                        : "  curl -N %s%s -H 'Content-Type: application/json' -d '{\"inputs\": \"%s\"%s}'%n%n",
                url.replaceFirst("^unix:(.*)", "--unix-socket $1 localhost"),
                registry.names().size() == 1 ? "/invocations" : "/predictions/" + name,
                "The capital of France is",
                first.get().plan().orElseThrow().routes().contains("/generate") ? ", \"stream\": true" : "");
    }
}
