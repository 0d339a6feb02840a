package headrace.serving;

import com.fasterxml.jackson.databind.ObjectMapper;
import headrace.wlm.settings.ConfigException;
import io.vertx.core.Future;
import io.vertx.core.Vertx;
import io.vertx.core.VertxOptions;
import io.vertx.core.file.FileSystemOptions;
import java.io.IOException;
import java.util.concurrent.CompletionException;
import java.util.concurrent.TimeUnit;

/** Runs the frontend until it is signalled, or exits with 1 if it cannot start. */
public final class Main {
    private static final int STOP_SECONDS = 5;

    private Main() {}

    public static void main(String[] arguments) throws IOException {
        System.setProperty("vertx.disableDnsResolver", "true");
        // Both keep libraries off sun.misc.Unsafe, which newer JVMs warn about.
        System.setProperty("io.netty.noUnsafe", "true");
        System.setProperty("msgpack.universal-buffer", "true");
        Launch launch = new ObjectMapper().readValue(arguments[0], Launch.class);
        FileSystemOptions noFileCache =
                new FileSystemOptions().setClassPathResolvingEnabled(false).setFileCachingEnabled(false);
        Vertx vertx = Vertx.vertx(new VertxOptions().setEventLoopPoolSize(1).setFileSystemOptions(noFileCache));
        Frontend frontend = new Frontend(launch);
        Runtime.getRuntime().addShutdownHook(new Thread(() -> vertx.close()
                .toCompletionStage()
                .toCompletableFuture()
                .completeOnTimeout(null, STOP_SECONDS, TimeUnit.SECONDS)
                .join()));
        try {
            Future<?> ready = vertx.deployVerticle(frontend).compose(id -> frontend.ready());
            ready.toCompletionStage().toCompletableFuture().join();
        } catch (CompletionException e) {
            if (e.getCause() instanceof ConfigException cause) {
                System.err.println("Error: " + cause.getMessage());
            } else {
                e.getCause().printStackTrace();
            }
            System.exit(1);
        }
    }
}
