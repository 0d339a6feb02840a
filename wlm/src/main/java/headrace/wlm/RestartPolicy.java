package headrace.wlm;

import java.time.Duration;
import java.util.Optional;

/** Decides when to start a worker in place of one that is gone. */
final class RestartPolicy {
    private static final int MAX_FAILED_LOADS = 3;

    private RestartPolicy() {}

    /** Empty means never. {@code numFailedLoads} counts the replacements in a row that did not load. */
    static Optional<Duration> delay(int numFailedLoads) {
        return Optional.of(Duration.ofSeconds(numFailedLoads)).filter(delay -> numFailedLoads < MAX_FAILED_LOADS);
    }
}
