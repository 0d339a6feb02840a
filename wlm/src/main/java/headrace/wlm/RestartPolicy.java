package headrace.wlm;

import java.time.Duration;
import java.util.Optional;

/** Decides when to start a worker in place of one that is gone. */
final class RestartPolicy {
    private static final int MAX_FAILED_LOADS = 3;
    private static final int MAX_DELAY_SECONDS = 60;

    private RestartPolicy() {}

    /** Empty means that the model has failed. {@code numFailedLoads} counts this worker's attempts in a row. */
    static Optional<Duration> delay(int numFailedLoads, int numOthersLoaded) {
        if (numFailedLoads >= MAX_FAILED_LOADS && numOthersLoaded == 0) {
            return Optional.empty();
        }
        return Optional.of(Duration.ofSeconds(Math.min(numFailedLoads, MAX_DELAY_SECONDS)));
    }
}
