package headrace.serving.inference;

import io.vertx.core.Vertx;
import java.util.function.Consumer;

/** Sends keep-alive events on an idle stream, as during a long prefill or a worker restart, so no proxy times out. */
final class KeepAlive {
    private static final int CHECK_MILLIS = 5000;

    private final Vertx vertx;
    private final long timer;
    private boolean isIdle = true;
    private int numNewlines = 2; // Trailing newlines so far. A handler's chunk may end inside an SSE event.

    KeepAlive(Vertx vertx, byte[] event, Consumer<byte[]> send) {
        this.vertx = vertx;
        this.timer = vertx.setPeriodic(CHECK_MILLIS, ignored -> {
            if (isIdle && numNewlines >= 2) {
                send.accept(event);
            }
            isIdle = true;
        });
    }

    void onSent(byte[] data) {
        isIdle = false;
        for (int index = Math.max(0, data.length - 4); index < data.length; index++) {
            numNewlines = data[index] == '\n' ? numNewlines + 1 : data[index] == '\r' ? numNewlines : 0;
        }
    }

    void stop() {
        vertx.cancelTimer(timer);
    }
}
