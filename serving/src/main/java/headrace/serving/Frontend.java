package headrace.serving;

import headrace.serving.reports.Reports;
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
import java.util.ArrayList;
import java.util.List;
import java.util.Optional;
import java.util.concurrent.TimeUnit;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Opens the ports, then loads the models. Everything it makes lives on its one event loop, so nothing needs a lock. */
final class Frontend extends VerticleBase {
    private static final Logger LOG = LoggerFactory.getLogger(Frontend.class);
    private static final int FAILED_FAST = 137;
    private static final int POLL_MILLIS = 50;

    private final Launch launch;
    private Registry registry;
    private Clients clients;
    private Reports reports;
    private Intake intake;
    private Routes routes;
    private Future<?> ready;

    Frontend(Launch launch) {
        this.launch = launch;
    }

    @Override
    public Future<?> start() {
        Clock clock = Clock.of(vertx);
        registry = new Registry(new Host(WorkerProcess.launcher(vertx), clock, launch.python()), this::onFailedModel);
        Optional<ModelStore> store = Optional.ofNullable(launch.store()).map(folder ->
                new ModelStore(Path.of(folder), registry, clock, url -> launch.source(url, null, null, List.of())));
        List<ModelSource> sources = new ArrayList<>(launch.models());
        store.ifPresent(each -> sources.addAll(each.open()));
        if (sources.isEmpty() && launch.fallback() != null) {
            sources.add(launch.fallback());
        }
        Heap.watch(vertx);
        clients = new Clients(vertx, launch);
        reports = new Reports(launch.reports(), registry);
        intake = new Intake(launch, clients, reports);
        routes = new Routes(vertx, launch, registry, intake, reports);
        Future<?> management = launch.sharesAddress()
                ? Future.succeededFuture()
                : Listener.open(vertx, launch.management(), launch.tls(), routes.create(false, true), clients)
                        .onSuccess(url -> LOG.info("Management is on {}", url));
        return management
                .compose(ignored -> Listener.open(
                        vertx, launch.inference(), launch.tls(), routes.create(true, launch.sharesAddress()), clients))
                .map(url -> {
                    LOG.info("Listening on {}", url);
                    ready = registry.loadAtStartup(sources).map(ignored -> {
                        store.ifPresent(each -> each.watch(vertx));
                        announce(url);
                        return url;
                    });
                    return url;
                });
    }

    /** Completes when every start-up model can answer. Only after the verticle has started. */
    Future<?> ready() {
        return ready;
    }

    @Override
    public Future<?> stop() {
        return registry.stop().eventually(reports::stop);
    }

    /** Refuses new work, and completes when the rest is answered or the grace period is over. From any thread. */
    Future<Void> drain() {
        Promise<Void> drained = Promise.promise();
        context.runOnContext(ignored -> {
            intake.close();
            long seconds = registry.hasStarted() ? launch.graceSeconds() : 0;
            long end = System.nanoTime() + TimeUnit.SECONDS.toNanos(seconds);
            LOG.info("Shutting down. Open requests have {} s", seconds);
            vertx.setPeriodic(1, POLL_MILLIS, timer -> {
                if (clients.areAnswered() || System.nanoTime() > end) {
                    vertx.cancelTimer(timer);
                    registry.stop().onComplete(stopped -> drained.complete()); // It ends the rest with their errors.
                }
            });
        });
        return drained.future();
    }

    private void announce(String url) {
        if (launch.gatewaySecret() != null) {
            new Gateway(context, launch, registry, routes.management()).open(url);
        } else {
            String console = url.startsWith("unix:") ? "" : "  The console is at " + url + "/console/\n\n";
            System.out.print(Log.notice("INFO", "\nHeadrace is serving at " + url + "\n\n" + example(url) + console));
        }
    }

    private void onFailedModel() {
        if (launch.failsFast()) {
            new Thread(() -> Main.exit(FAILED_FAST)).start(); // Exiting waits for the event loop.
        }
    }

    private String example(String url) {
        Optional<Model> first = registry.listed().findFirst();
        if (first.isEmpty()) {
            String where = launch.store() == null ? "" : "put a model's directory into " + launch.store() + ", or ";
            return "  It has no models: %sPOST /models?url=MODEL%n%n".formatted(where);
        }
        String name = URLEncoder.encode(first.get().name(), StandardCharsets.UTF_8).replace("+", "%20");
        return String.format(
                "  curl -N %s%s -H 'Content-Type: application/json' -d '{\"inputs\": \"%s\"%s}'%n%n",
                url.replaceFirst("^unix:(.*)", "--unix-socket $1 localhost"),
                registry.names().size() == 1 ? "/invocations" : "/predictions/" + name,
                "The capital of France is",
                first.get().maxModelLen().isPresent() ? ", \"stream\": true" : "");
    }
}
