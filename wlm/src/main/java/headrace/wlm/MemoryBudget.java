package headrace.wlm;

import static java.util.Comparator.comparingLong;

import java.util.LinkedHashMap;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import java.util.function.Predicate;
import java.util.stream.Stream;

/**
 * Divides the main memory among all models' workers. Each claims what it cannot give up, and the KV caches may grow
 * into equal parts of the rest. Workers above their model's minimum make room for a model that has none.
 */
public final class MemoryBudget {
    /** Whether a worker may start. */
    enum Verdict {
        NOW,
        SOON,
        NO
    }

    private static final int PATIENCE_MILLIS = 5000; // Then a busy worker is given no more jobs, so that none starves.

    private final Clock clock;
    private final Set<Pool> pools = new LinkedHashSet<>();
    private final Map<Pool, Long> waitingSince = new LinkedHashMap<>();
    private long totalBytes = Long.MIN_VALUE;

    MemoryBudget(Clock clock) {
        this.clock = clock;
    }

    /** Each model measures what is free when it is prepared, so the largest figure is nearest to the whole. */
    void join(Pool pool) {
        if (pool.plan().memory().workerBytes() > 0) {
            pools.add(pool);
            totalBytes = Math.max(totalBytes, pool.plan().memory().budgetBytes());
        }
    }

    void leave(Pool pool) {
        pools.remove(pool);
        stopWaiting(pool);
    }

    void stopWaiting(Pool pool) {
        waitingSince.remove(pool);
    }

    /** Empty if no other model has a worker. The version that this one replaces does not count: it is about to go. */
    Optional<Long> freeFor(Pool pool) {
        long others = othersThan(pool).mapToLong(other -> claimed(other.workers()) + other.heldForReplacements()).sum();
        return others == 0 || !pools.contains(pool)
                ? Optional.empty()
                : Optional.of(totalBytes - others - claimed(pool.workers()));
    }

    /** For a worker that a model can do without. */
    boolean hasRoomFor(Pool pool) {
        return waitingSince.isEmpty() && missing(pool) <= 0;
    }

    /** Makes room, for the models in the order in which they first asked. After SOON, ask again or stop waiting. */
    Verdict ask(Pool pool) {
        long missing = missing(pool);
        List<Worker> leaving = countedWorkers(pool)
                .filter(worker -> worker.state() == Worker.State.UNLOADING).toList();
        long coming = claimed(leaving.stream());
        if (missing > coming + claimed(othersThan(pool).flatMap(Pool::spareWorkers))) {
            stopWaiting(pool);
            return Verdict.NO;
        }
        long waited = clock.millis() - waitingSince.computeIfAbsent(pool, ignored -> clock.millis());
        if (waitingSince.keySet().iterator().next() != pool && pools.contains(pool)) {
            return Verdict.SOON;
        }
        if (missing <= 0) {
            stopWaiting(pool);
            return Verdict.NOW;
        }
        boolean needsMore = missing > claimed(leaving.stream().filter(worker -> !worker.isBusy()));
        if (needsMore && !evict(pool, Worker::isIdle) && missing > coming && waited >= PATIENCE_MILLIS) {
            evict(pool, Worker::hasHadItsTurn);
        }
        return Verdict.SOON;
    }

    /** Stops the worker that was used longest ago, of those that other models can spare. False if there is none. */
    boolean evict(Pool pool, Predicate<Worker> isEligible) {
        Optional<Worker> oldest = othersThan(pool).flatMap(Pool::spareWorkers)
                .filter(worker -> pools.contains(pool) && isEligible.test(worker))
                .min(comparingLong(Worker::lastUsedMillis));
        oldest.ifPresent(worker -> worker.makeRoomFor(pool.label()));
        return oldest.isPresent();
    }

    /** How far each of this model's KV caches may grow past its claim. Empty if there is no other model's worker. */
    Optional<Long> surplusFor(Pool pool) {
        long numCaches = countedWorkers(pool).filter(worker -> !worker.hasLoaded() || worker.cacheBytes() > 0).count();
        return freeFor(pool).map(free -> Math.max(0, free) / Math.max(1, numCaches));
    }

    /** A model that fits only with a smaller cache than it wants needs the whole budget. */
    private long missing(Pool pool) {
        long needed = Math.max(pool.plan().memory().workerBytes(), Math.min(pool.neededBytes(), totalBytes));
        return freeFor(pool).map(free -> needed - free).orElse(0L);
    }

    /** Its own and other models', but not those of the version that it replaces. */
    private Stream<Worker> countedWorkers(Pool pool) {
        return Stream.concat(othersThan(pool), Stream.of(pool)).flatMap(Pool::workers);
    }

    private Stream<Pool> othersThan(Pool pool) {
        return pools.stream().filter(other -> !other.label().equals(pool.label()));
    }

    private static long claimed(Stream<Worker> workers) {
        return workers.mapToLong(Worker::claimedBytes).sum();
    }
}
