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
import java.util.concurrent.atomic.AtomicInteger;
import org.slf4j.bridge.SLF4JBridgeHandler;

/** Runs the frontend until it is signalled, and then exits with 0; or with 1 if it cannot start. */
public final class Main {
    private static final int STOP_SECONDS = 5;
    private static final int RUNNING = -1;
    private static final AtomicInteger STATUS = new AtomicInteger(RUNNING);

    private Main() {}

    public static void main(String[] arguments) {
        System.setProperty("vertx.disableDnsResolver", "true");
        // Both keep libraries off sun.misc.Unsafe, which newer JVMs warn about.
        System.setProperty("io.netty.noUnsafe", "true");
        System.setProperty("msgpack.universal-buffer", "true");
        SLF4JBridgeHandler.removeHandlersForRootLogger(); // OpenTelemetry and py4j use the JDK's log.
        SLF4JBridgeHandler.install();
        FileSystemOptions noFileCache =
                new FileSystemOptions().setClassPathResolvingEnabled(false).setFileCachingEnabled(false);
        Vertx vertx = Vertx.vertx(new VertxOptions().setEventLoopPoolSize(1).setFileSystemOptions(noFileCache));
        try {
            Launch launch = new ObjectMapper()
                    .setPropertyNamingStrategy(PropertyNamingStrategies.SNAKE_CASE)
                    .readValue(System.getenv(WorkerProcess.LAUNCH_VARIABLE), Launch.class);
            Frontend frontend = new Frontend(launch);
            Future<?> deployed = vertx.deployVerticle(frontend);
            Runtime.getRuntime().addShutdownHook(new Thread(() -> {
                if (STATUS.compareAndSet(RUNNING, 0)) {
                    await(deployed.compose(id -> frontend.drain()), launch.graceSeconds() + STOP_SECONDS);
                }
                await(vertx.close(), STOP_SECONDS);
                Listener.removeSocketFiles();
                Runtime.getRuntime().halt(STATUS.get()); // The JVM would add the signal's number to 128.
            }));
            if (launch.gatewaySecret() != null) {
                Gateway.endWithParent();
            }
            deployed.compose(id -> frontend.ready()).toCompletionStage().toCompletableFuture().join();
        } catch (CompletionException | IOException e) {
            if (!(e.getCause() instanceof LoadException cause)) {
                e.printStackTrace();
            } else if (STATUS.get() == RUNNING) {
                System.err.print(Log.notice("ERROR", "Error: " + cause.getMessage() + "\n"));
            }
            exit(1);
        }
    }

    /** Without a grace period. */
    static void exit(int status) {
        STATUS.compareAndSet(RUNNING, status);
        System.exit(status);
    }

    private static void await(Future<?> done, int seconds) {
        done.otherwiseEmpty().toCompletionStage().toCompletableFuture()
                .completeOnTimeout(null, seconds, TimeUnit.SECONDS)
                .join();
    }
}
