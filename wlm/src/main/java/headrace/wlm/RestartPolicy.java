package headrace.wlm;

import java.time.Duration;
import java.util.ArrayDeque;
import java.util.Deque;
import java.util.List;

/** Decides when a model's lost worker is replaced, and when the model has failed for good. */
final class RestartPolicy {
    private static final int MAX_FAILED_LOADS = 3;
    private static final int MAX_DELAY_SECONDS = 60;
    private static final int MAX_SHORTAGE_DELAY_SECONDS = 10;
    private static final Duration WINDOW = Duration.ofHours(1);

    private final int threshold;
    private final Deque<Long> crashes = new ArrayDeque<>();
    private int numFailedLoads;
    private int numShortages;
    private long pausedUntil = Long.MIN_VALUE;

    RestartPolicy(int threshold) {
        this.threshold = threshold;
    }

    boolean allowsStart(long now) {
        return now >= pausedUntil;
    }

    void recordLoad() {
        numFailedLoads = 0;
        numShortages = 0;
    }

    /** A load that found too little memory is tried again for ever. */
    void recordShortage(long now) {
        pausedUntil = now + 1000L * Math.min(++numShortages, MAX_SHORTAGE_DELAY_SECONDS);
    }

    boolean isShortOfMemory() {
        return numShortages > 0;
    }

    /** False if the model has failed. */
    boolean survivesFailedLoad(long now, boolean hasOtherWorkers) {
        numFailedLoads++;
        pausedUntil = now + 1000L * Math.min(numFailedLoads, MAX_DELAY_SECONDS);
        return hasOtherWorkers || numFailedLoads < MAX_FAILED_LOADS;
    }

    /** A request that caused several crashes counts as one crash, so this forgets its earlier crashes. */
    void forgive(List<Long> times) {
        crashes.removeAll(times);
    }

    /** False if the model has failed. */
    boolean survivesCrash(long now) {
        crashes.removeIf(time -> now - time > WINDOW.toMillis());
        int numRecent = (int) crashes.stream().filter(time -> now - time < 1000L * MAX_DELAY_SECONDS).count();
        pausedUntil = now + 1000L * Math.min((1 << Math.min(numRecent, 10)) / 2, MAX_DELAY_SECONDS / 2);
        crashes.add(now);
        return crashes.size() <= threshold;
    }
}
