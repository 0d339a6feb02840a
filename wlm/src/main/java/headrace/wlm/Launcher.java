package headrace.wlm;

import headrace.wlm.frames.FromWorker;
import headrace.wlm.frames.ToWorker;
import io.vertx.core.Future;
import java.util.Map;
import java.util.function.Consumer;

/** Starts workers. Their callbacks arrive later, on the one event loop that owns all of this package's state. */
public interface Launcher {
    /** {@code onExit} is called once, after the last frame, with a phrase such as "exited with status 1". */
    Link launch(
            String python,
            Map<String, String> environment,
            ToWorker firstFrame,
            Consumer<FromWorker> onFrame,
            Consumer<String> onExit);

    /** The frontend's end of one worker. */
    interface Link {
        /** May be called only after the worker has sent a frame. */
        void send(ToWorker frame);

        /** Stops reading, which blocks the worker once the socket is full, until {@code resumption} completes. */
        void pauseUntil(Future<?> resumption);

        /** Completes when the worker is gone. */
        Future<Void> kill();
    }
}
