package headrace.wlm;

import headrace.wlm.frames.FrameCodec;
import headrace.wlm.frames.FromWorker;
import headrace.wlm.frames.ToWorker;
import io.vertx.core.Future;
import io.vertx.core.Handler;
import io.vertx.core.Promise;
import io.vertx.core.Vertx;
import io.vertx.core.buffer.Buffer;
import io.vertx.core.net.NetServer;
import io.vertx.core.net.NetSocket;
import io.vertx.core.net.SocketAddress;
import java.io.IOException;
import java.lang.ProcessBuilder.Redirect;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.function.Consumer;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Owns one Python child process, which connects back to a Unix socket in a private directory. */
public final class WorkerProcess implements Launcher.Link {
    /** The frontend's launch settings. They may hold an API key, so workers do not inherit it. */
    public static final String LAUNCH_VARIABLE = "HEADRACE_LAUNCH";

    private static final Logger LOG = LoggerFactory.getLogger(WorkerProcess.class);
    private static final long LAST_FRAMES_MILLIS = 500;

    private final Vertx vertx;
    private final NetServer server;
    private final Promise<String> exit = Promise.promise();
    private final Promise<Void> closed = Promise.promise();
    private Path socketFile;
    private Process process;
    private NetSocket socket;

    private WorkerProcess(Vertx vertx) {
        this.vertx = vertx;
        this.server = vertx.createNetServer();
    }

    public static Launcher launcher(Vertx vertx) {
        return (python, environment, firstFrame, onFrame, onExit) -> {
            WorkerProcess worker = new WorkerProcess(vertx);
            worker.exit.future().onSuccess(onExit::accept);
            worker.server.connectHandler(socket -> worker.connect(socket, firstFrame, onFrame));
            vertx.runOnContext(ignored -> worker.listen()
                    .compose(listening -> worker.spawn(python, environment))
                    .onComplete(result -> {
                        worker.stopListening();
                        worker.exit.complete(result.succeeded() ? result.result() : "did not start: " + result.cause());
                    }));
            return worker;
        };
    }

    @Override
    public void send(ToWorker frame) {
        socket.write(FrameCodec.encode(frame));
    }

    @Override
    public void pauseUntil(Future<?> resumption) {
        socket.pause();
        resumption.onComplete(ignored -> socket.resume());
    }

    @Override
    public Future<Void> kill() {
        closed.tryComplete();
        return exit.future().mapEmpty();
    }

    private Future<NetServer> listen() {
        try {
            socketFile = Files.createTempDirectory("headrace").resolve("socket"); // Only this user can enter.
            return server.listen(SocketAddress.domainSocketAddress(socketFile.toString()));
        } catch (IOException e) {
            return Future.failedFuture(e);
        }
    }

    /** Completes when the process has exited, and whatever it wrote last has been read. */
    private Future<String> spawn(String python, Map<String, String> environment) {
        try {
            // -P keeps the working directory off Python's path, where it could shadow a library.
            // The worker's stdin closes when either process ends, which kills the worker's children: see tether.py.
            ProcessBuilder builder =
                    new ProcessBuilder(python, "-uP", "-m", "headrace.worker", socketFile.toString(), "--tethered");
            builder.environment().remove(LAUNCH_VARIABLE);
            builder.environment().putAll(environment);
            process = builder.redirectOutput(Redirect.INHERIT).redirectError(Redirect.INHERIT).start();
        } catch (IOException e) {
            return Future.failedFuture(e);
        }
        closed.future().onSuccess(ignored -> {
            List<ProcessHandle> descendants = process.descendants().toList(); // Even outside the process group.
            process.destroyForcibly();
            descendants.forEach(ProcessHandle::destroyForcibly);
        });
        return Future.fromCompletionStage(process.onExit(), vertx.getOrCreateContext()).compose(ended -> {
            // The socket stays open if it was never connected, or if a child of the worker holds it.
            vertx.setTimer(LAST_FRAMES_MILLIS, ignored -> closed.tryComplete());
            return closed.future().map("(pid %d) exited with status %d".formatted(ended.pid(), ended.exitValue()));
        });
    }

    private void connect(NetSocket connection, ToWorker firstFrame, Consumer<FromWorker> onFrame) {
        socket = connection;
        removeSocketFile(); // Now, so that nothing is left on disk however the frontend ends.
        Handler<Buffer> decoder = FrameCodec.decoder(onFrame);
        socket.exceptionHandler(error -> closed.tryComplete()).closeHandler(ignored -> closed.tryComplete());
        socket.handler(bytes -> {
            try {
                if (!closed.future().isComplete()) {
                    decoder.handle(bytes);
                }
            } catch (RuntimeException e) {
                LOG.error("Worker {} broke the protocol", process.pid(), e);
                kill();
            }
        });
        send(firstFrame);
    }

    private void stopListening() {
        server.close();
        removeSocketFile();
    }

    private void removeSocketFile() {
        try {
            if (socketFile != null) {
                Files.deleteIfExists(socketFile);
                Files.deleteIfExists(socketFile.getParent());
            }
        } catch (IOException e) {
            LOG.warn("Could not remove {}: {}", socketFile, e.toString());
        }
    }
}
