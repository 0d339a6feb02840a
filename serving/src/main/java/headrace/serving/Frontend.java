package headrace.serving;

import headrace.wlm.Launcher;
import headrace.wlm.Model;
import headrace.wlm.ModelSource;
import headrace.wlm.WorkerProcess;
import headrace.wlm.settings.ConfigException;
import io.vertx.core.Future;
import io.vertx.core.VerticleBase;
import io.vertx.core.http.HttpServer;
import io.vertx.core.http.HttpServerOptions;
import java.net.URLEncoder;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.LinkedHashMap;
import java.util.Map;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Opens the port, then loads the models. Everything it makes lives on its one event loop, so nothing needs a lock. */
final class Frontend extends VerticleBase {
    private static final Logger LOG = LoggerFactory.getLogger(Frontend.class);

    private final Launch launch;
    private final Map<String, Model> models = new LinkedHashMap<>();
    private Future<?> ready;

    Frontend(Launch launch) {
        this.launch = launch;
    }

    @Override
    public Future<?> start() {
        Launcher launcher = WorkerProcess.launcher(vertx, launch.python());
        for (String argument : launch.models()) {
            ModelSource source = ModelSource.resolve(argument, launch.settings());
            if (models.put(source.name(), new Model(source, launcher, this::schedule)) != null) {
                throw new ConfigException("Two models have the name " + source.name());
            }
        }
        HttpServerOptions options =
                new HttpServerOptions().setHttp2ClearTextEnabled(false).setHandle100ContinueAutomatically(true);
        return vertx.createHttpServer(options)
                .requestHandler(Routes.create(vertx, models))
                .exceptionHandler(error -> LOG.debug("A connection failed", error))
                .listen(launch.port(), launch.host())
                .recover(error -> Future.failedFuture(new ConfigException(
                        "Cannot listen on %s:%d: %s".formatted(launch.host(), launch.port(), error.getMessage()))))
                .map(server -> ready = loadModels(server));
    }

    /** Completes when every model can answer. Only after the verticle has started. */
    Future<?> ready() {
        return ready;
    }

    @Override
    public Future<?> stop() {
        return Future.all(models.values().stream().map(Model::stop).toList());
    }

    private Future<?> loadModels(HttpServer server) {
        String host = launch.host().contains(":") ? "[" + launch.host() + "]" : launch.host();
        String url = "http://" + host + ":" + server.actualPort();
        LOG.info("Listening on {}", url);
        // One after another, so that each sees the memory that the earlier ones' weights have left.
        Future<Void> loaded = Future.succeededFuture();
        for (Model model : models.values()) {
            loaded = loaded.compose(ignored -> {
                LOG.info("Loading {}", model.name());
                return model.start(models.size());
            });
        }
        return loaded.onSuccess(ignored -> printExample(url));
    }

    private void printExample(String url) {
        String name = URLEncoder.encode(models.keySet().iterator().next(), StandardCharsets.UTF_8).replace("+", "%20");
        System.out.printf(
                "%nHeadrace is serving at %s%n%n  curl -N %s%s -H 'Content-Type: application/json' -d '%s'%n%n",
                url,
                url,
                models.size() == 1 ? "/invocations" : "/predictions/" + name,
                "{\"inputs\": \"The capital of France is\", \"stream\": true}");
    }

    private void schedule(Duration delay, Runnable action) {
        vertx.setTimer(Math.max(1, delay.toMillis()), ignored -> action.run());
    }
}
