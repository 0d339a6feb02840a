package headrace.wlm;

import io.vertx.core.Vertx;

/** The time and timers, which tests replace with a fake. */
public interface Clock {
    /** Monotonic milliseconds, from an arbitrary origin. */
    long millis();

    /** The action runs on the event loop. */
    void after(long millis, Runnable action);

    static Clock of(Vertx vertx) {
        return new Clock() {
            @Override
            public long millis() {
                return System.nanoTime() / 1_000_000;
            }

            @Override
            public void after(long millis, Runnable action) {
                vertx.setTimer(Math.max(1, millis), ignored -> action.run());
            }
        };
    }
}
