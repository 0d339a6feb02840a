package headrace.serving.management;

import headrace.serving.http.ApiError;
import headrace.serving.http.ServerConfig;
import headrace.wlm.Model;
import headrace.wlm.ModelSource;
import headrace.wlm.Registry;
import headrace.wlm.frames.Setting;
import io.vertx.core.Context;
import io.vertx.core.Future;
import io.vertx.core.Promise;
import io.vertx.core.json.JsonObject;
import java.net.InetAddress;
import java.util.List;
import java.util.Map;
import java.util.function.Supplier;
import py4j.GatewayServer;

/** The py4j entry point that {@code headrace.Server} calls. Each call returns JSON with a result or an error. */
public final class PythonGateway {
    private final Context loop;
    private final ServerConfig config;
    private final Registry registry;
    private final ModelAdmin admin;

    public PythonGateway(Context loop, ServerConfig config, Registry registry, ModelAdmin admin) {
        this.loop = loop;
        this.config = config;
        this.registry = registry;
        this.admin = admin;
    }

    /** Starts the py4j server, and prints its address for the parent Python process. */
    public void open(String url) {
        GatewayServer server = new GatewayServer.GatewayServerBuilder(this)
                .javaAddress(InetAddress.getLoopbackAddress())
                .javaPort(0)
                .authToken(config.gatewaySecret())
                .build();
        server.start();
        String host = server.getAddress().getHostAddress();
        System.out.println(JsonObject.of("gateway_host", host, "gateway_port", server.getListeningPort(), "url", url));
    }

    /** The name and the version may be null. The result is the path that identifies the model in the other calls. */
    public String load(String url, String name, String version, Map<String, String> settings) {
        List<Setting> overrides = settings.entrySet().stream()
                .map(entry -> new Setting(entry.getKey(), entry.getValue(), "Server.load()"))
                .toList();
        return call(() -> {
            ModelSource source = admin.source(url, name, version, overrides);
            return admin.load(source).map(source.name() + (version == null ? "" : "/" + version));
        });
    }

    public String scale(String path, Map<String, Object> limits) {
        return call(() -> admin.scale(ModelQueries.find(registry, path), new RequestParams(new JsonObject(limits))));
    }

    public String unload(String path) {
        return call(() -> admin.unload(ModelQueries.find(registry, path)));
    }

    /** Describes every model if {@code path} is null. */
    public String describe(String path) {
        return call(() -> {
            List<Model> models = path == null ? registry.listed().toList() : ModelQueries.find(registry, path);
            return Future.succeededFuture(models.stream().map(new ModelQueries(registry)::details).toList());
        });
    }

    private String call(Supplier<Future<?>> action) {
        Promise<Void> onLoop = Promise.promise();
        Future<JsonObject> answer = onLoop.future()
                .compose(ignored -> action.get().map(result -> JsonObject.of("result", result)))
                .otherwise(error -> JsonObject.of(
                        "refusal", error instanceof ApiError.Raised raised ? raised.error : ApiError.INTERNAL,
                        "message", String.valueOf(error.getMessage())));
        loop.runOnContext(onLoop::complete);
        return answer.toCompletionStage().toCompletableFuture().join().encode();
    }
}
