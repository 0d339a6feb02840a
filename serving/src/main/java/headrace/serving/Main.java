package headrace.serving;

import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.PropertyNamingStrategies;
import headrace.wlm.LoadException;
import headrace.wlm.WorkerProcess;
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

    public static void main(String[] arguments) {
        System.setProperty("vertx.disableDnsResolver", "true");
        // Both keep libraries off sun.misc.Unsafe, which newer JVMs warn about.
        System.setProperty("io.netty.noUnsafe", "true");
        System.setProperty("msgpack.universal-buffer", "true");
        FileSystemOptions noFileCache =
                new FileSystemOptions().setClassPathResolvingEnabled(false).setFileCachingEnabled(false);
        Vertx vertx = Vertx.vertx(new VertxOptions().setEventLoopPoolSize(1).setFileSystemOptions(noFileCache));
        Runtime.getRuntime().addShutdownHook(new Thread(() -> vertx.close()
                .toCompletionStage()
                .toCompletableFuture()
                .completeOnTimeout(null, STOP_SECONDS, TimeUnit.SECONDS)
                .join()));
        try {
            Frontend frontend = new Frontend(new ObjectMapper()
                    .setPropertyNamingStrategy(PropertyNamingStrategies.SNAKE_CASE)
                    .readValue(System.getenv(WorkerProcess.LAUNCH_VARIABLE), Launch.class));
            Future<?> ready = vertx.deployVerticle(frontend).compose(id -> frontend.ready());
            ready.toCompletionStage().toCompletableFuture().join();
        } catch (CompletionException | IOException e) {
            if (e.getCause() instanceof LoadException cause) {
                System.err.print(Log.notice("ERROR", "Error: " + cause.getMessage() + "\n"));
            } else {
                e.printStackTrace();
            }
            System.exit(1);
        }
    }
}
