package headrace.serving;

import headrace.wlm.Model;
import headrace.wlm.ModelSource;
import headrace.wlm.Registry;
import headrace.wlm.frames.Setting;
import io.vertx.core.Context;
import io.vertx.core.Future;
import io.vertx.core.Promise;
import io.vertx.core.json.JsonObject;
import java.io.IOException;
import java.io.OutputStream;
import java.net.InetAddress;
import java.util.List;
import java.util.Map;
import java.util.function.Supplier;
import py4j.GatewayServer;

/** What {@code headrace.Server} calls through py4j. Each answer is JSON, with a result or a refusal. */
public final class Gateway {
    private final Context loop;
    private final Launch launch;
    private final Registry registry;
    private final Management management;

    Gateway(Context loop, Launch launch, Registry registry, Management management) {
        this.loop = loop;
        this.launch = launch;
        this.registry = registry;
        this.management = management;
    }

    /** The parent holds the standard input open for as long as it lives. */
    static void endWithParent() {
        new Thread(() -> {
            try {
                System.in.transferTo(OutputStream.nullOutputStream());
            } catch (IOException e) {
                Main.exit(1);
            }
            Main.exit(0);
        }).start();
    }

    /** Tells the parent where it listens. */
    void open(String url) {
        GatewayServer server = new GatewayServer.GatewayServerBuilder(this)
                .javaAddress(InetAddress.getLoopbackAddress())
                .javaPort(0)
                .authToken(launch.gatewaySecret())
                .build();
        server.start();
        String host = server.getAddress().getHostAddress();
        System.out.println(JsonObject.of("gateway_host", host, "gateway_port", server.getListeningPort(), "url", url));
    }

    /** The name and the version may be null. Gives the path that the other calls know the model by. */
    public String load(String url, String name, String version, Map<String, String> settings) {
        List<Setting> own = settings.entrySet().stream()
                .map(each -> new Setting(each.getKey(), each.getValue(), "Server.load()"))
                .toList();
        return call(() -> {
            ModelSource source = management.source(url, name, version, own);
            return management.load(source).map(source.name() + (version == null ? "" : "/" + version));
        });
    }

    public String scale(String path, Map<String, Object> limits) {
        return call(() -> management.scale(Listing.find(registry, path), new Parameters(new JsonObject(limits))));
    }

    public String unload(String path) {
        return call(() -> management.unload(Listing.find(registry, path)));
    }

    /** All of them, if {@code path} is null. */
    public String describe(String path) {
        return call(() -> {
            List<Model> models = path == null ? registry.listed().toList() : Listing.find(registry, path);
            return Future.succeededFuture(models.stream().map(new Listing(registry)::details).toList());
        });
    }

    private String call(Supplier<Future<?>> action) {
        Promise<Void> onLoop = Promise.promise();
        Future<JsonObject> answer = onLoop.future()
                .compose(ignored -> action.get().map(result -> JsonObject.of("result", result)))
                .otherwise(error -> JsonObject.of(
                        "refusal", error instanceof Refusal.Raised raised ? raised.refusal : Refusal.INTERNAL,
                        "message", String.valueOf(error.getMessage())));
        loop.runOnContext(onLoop::complete);
        return answer.toCompletionStage().toCompletableFuture().join().encode();
    }
}
