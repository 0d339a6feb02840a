package headrace.serving;

import io.vertx.core.Vertx;

/** Collects old garbage. In Java 25 the serial collector lets it fill the largest heap first, which is gigabytes. */
final class Heap {
    private static final int CHECK_MILLIS = 1000;

    private long liveBytes = usedBytes();

    private Heap() {}

    static void watch(Vertx vertx) {
        Heap heap = new Heap();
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
