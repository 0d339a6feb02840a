package headrace.wlm;

import static java.util.Comparator.comparingInt;
import static java.util.Comparator.comparingLong;
import static java.util.stream.Collectors.counting;
import static java.util.stream.Collectors.groupingBy;

import java.util.ArrayList;
import java.util.Comparator;
import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.function.Predicate;
import java.util.stream.Stream;

/** Orders the jobs that wait for a model, so that each API key gets a fair share of the workers and of the queue. */
final class JobQueue {
    private record Waiting(Job job, long since) {}

    private final Map<Long, Waiting> waiting = new LinkedHashMap<>();
    private final Map<String, Long> lastTurns = new HashMap<>(); // By the key's name.
    private long numTurns;

    void add(Job job, long now) {
        waiting.put(job.id(), new Waiting(job, now));
    }

    /** Returns false if the job was not waiting. */
    boolean remove(Job job) {
        return waiting.remove(job.id()) != null;
    }

    int size() {
        return waiting.size();
    }

    boolean isEmpty() {
        return waiting.isEmpty();
    }

    Stream<Job> jobs() {
        return waiting.values().stream().map(Waiting::job);
    }

    /** When the oldest job arrived. The queue must not be empty. */
    long oldestMillis() {
        return waiting.values().iterator().next().since();
    }

    /**
     * Jobs that have outlived a worker go first. Then the key with the fewest {@code running} jobs has the turn,
     * and a tie goes to the key served least recently. Within a key the order is by priority, and then by age.
     */
    List<Job> take(int most, Predicate<Job> isEligible, Stream<Job> running) {
        Map<String, Long> numRunning = countByKey(running);
        Comparator<Job> order = comparingInt(Job::numCrashes).reversed()
                .thenComparingLong(job -> numRunning.getOrDefault(job.keyName(), 0L))
                .thenComparingLong(job -> lastTurns.getOrDefault(job.keyName(), 0L))
                .thenComparing(Job::keyName)
                .thenComparingLong(Job::priority);
        List<Job> taken = new ArrayList<>();
        while (taken.size() < most) {
            Optional<Job> next = jobs().filter(isEligible).min(order);
            if (next.isEmpty()) {
                break;
            }
            remove(next.get());
            numRunning.merge(next.get().keyName(), 1L, Long::sum);
            lastTurns.put(next.get().keyName(), ++numTurns);
            taken.add(next.get());
        }
        return taken;
    }

    List<Job> takeOlderThan(long millis) {
        List<Job> old = waiting.values().stream().filter(entry -> entry.since() < millis).map(Waiting::job).toList();
        old.forEach(this::remove);
        return old;
    }

    /** Makes room in a full queue: removes the last job of the key that has the most, if the newcomer's has fewer. */
    Optional<Job> evictFor(Job newcomer, Stream<Job> running) {
        Map<String, Long> numJobs = countByKey(Stream.concat(jobs(), running));
        long fairShare = numJobs.getOrDefault(newcomer.keyName(), 0L) + 1;
        Optional<Job> evicted = jobs()
                .filter(job -> numJobs.get(job.keyName()) > fairShare && job.numCrashes() == 0)
                .max(comparingLong((Job job) -> numJobs.get(job.keyName()))
                        .thenComparingLong(Job::priority)
                        .thenComparingLong(Job::id));
        evicted.ifPresent(this::remove);
        return evicted;
    }

    private static Map<String, Long> countByKey(Stream<Job> jobs) {
        return jobs.collect(groupingBy(Job::keyName, HashMap::new, counting()));
    }
}
