package headrace.serving;

import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.PropertyNamingStrategies;
import headrace.serving.http.HttpListener;
import headrace.serving.http.ServerConfig;
import headrace.serving.telemetry.LogLayout;
import headrace.wlm.LoadException;
import headrace.wlm.WorkerProcess;
import io.vertx.core.Future;
import io.vertx.core.Vertx;
import io.vertx.core.VertxOptions;
import io.vertx.core.file.FileSystemOptions;
import java.io.IOException;
import java.io.OutputStream;
import java.util.concurrent.CompletionException;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;
import org.slf4j.bridge.SLF4JBridgeHandler;

/** Runs the frontend until a signal stops it. The exit code is 0, or 1 if the frontend cannot start. */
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
            ServerConfig config = new ObjectMapper()
                    .setPropertyNamingStrategy(PropertyNamingStrategies.SNAKE_CASE)
                    .readValue(System.getenv(WorkerProcess.LAUNCH_VARIABLE), ServerConfig.class);
            Frontend frontend = new Frontend(config);
            Future<?> deployed = vertx.deployVerticle(frontend);
            Runtime.getRuntime().addShutdownHook(new Thread(() -> {
                if (STATUS.compareAndSet(RUNNING, 0)) {
                    await(deployed.compose(id -> frontend.drain()), config.graceSeconds() + STOP_SECONDS);
                }
                await(vertx.close(), STOP_SECONDS);
                HttpListener.removeSocketFiles();
                Runtime.getRuntime().halt(STATUS.get()); // The JVM would add the signal's number to 128.
            }));
            if (config.gatewaySecret() != null) {
                exitWithParent();
            }
            deployed.compose(id -> frontend.ready()).toCompletionStage().toCompletableFuture().join();
        } catch (CompletionException | IOException e) {
            if (!(e.getCause() instanceof LoadException cause)) {
                e.printStackTrace();
            } else if (STATUS.get() == RUNNING) {
                System.err.print(LogLayout.notice("ERROR", "Error: " + cause.getMessage() + "\n"));
            }
            exit(1);
        }
    }

    /** Exits without the grace period for open requests. */
    static void exit(int status) {
        STATUS.compareAndSet(RUNNING, status);
        System.exit(status);
    }

    /** Exits when standard input closes: the parent Python process holds it open for as long as that process lives. */
    private static void exitWithParent() {
        new Thread(() -> {
            try {
                System.in.transferTo(OutputStream.nullOutputStream());
            } catch (IOException e) {
                exit(1);
            }
            exit(0);
        }).start();
    }

    private static void await(Future<?> done, int seconds) {
        done.otherwiseEmpty().toCompletionStage().toCompletableFuture()
                .completeOnTimeout(null, seconds, TimeUnit.SECONDS)
                .join();
    }
}
