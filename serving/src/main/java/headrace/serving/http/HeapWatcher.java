package headrace.serving.http;

import io.vertx.core.Vertx;

/** Runs a full GC when the heap has doubled. Java 25's serial GC would let request garbage grow to gigabytes. */
public final class HeapWatcher {
    private static final int CHECK_MILLIS = 1000;

    private long liveBytes = usedBytes();

    private HeapWatcher() {}

    public static void watch(Vertx vertx) {
        HeapWatcher heap = new HeapWatcher();
        vertx.setPeriodic(CHECK_MILLIS, ignored -> heap.check());
    }

    /** A collection takes about 20 ms. */
    private void check() {
        if (usedBytes() > 2 * liveBytes + (12 << 20)) {
            System.gc();
            liveBytes = usedBytes();
        }
    }

    private static long usedBytes() {
        return Runtime.getRuntime().totalMemory() - Runtime.getRuntime().freeMemory();
    }
}
