package headrace.serving;

import io.vertx.core.Vertx;
import java.util.function.Consumer;

/** Fills a stream's silences, as during a long prefill or a worker's replacement, so that no proxy cuts it. */
final class KeepAlive {
    private static final int CHECK_MILLIS = 5000;

    private final Vertx vertx;
    private final long timer;
    private boolean isSilent = true;
    private int numNewlines = 2; // At the end of the stream so far. A handler's chunk may end inside an event.

    KeepAlive(Vertx vertx, byte[] event, Consumer<byte[]> send) {
        this.vertx = vertx;
        this.timer = vertx.setPeriodic(CHECK_MILLIS, ignored -> {
            if (isSilent && numNewlines >= 2) {
                send.accept(event);
            }
            isSilent = true;
        });
    }

    void onSent(byte[] data) {
        isSilent = false;
        for (int place = Math.max(0, data.length - 4); place < data.length; place++) {
            numNewlines = data[place] == '\n' ? numNewlines + 1 : data[place] == '\r' ? numNewlines : 0;
        }
    }

    void stop() {
        vertx.cancelTimer(timer);
    }
}
