package headrace.wlm;

import static java.util.Comparator.comparingInt;

import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;

/** Sends jobs with one cache key to one worker, whose prefix cache then holds what they share. */
final class Affinity {
    /** A worker that has room. */
    record Candidate(int id, int numJobs) {}

    private static final int MAX_KEYS = 1 << 16;
    private static final int SLACK_JOBS = 4;

    private final Map<Integer, Integer> workerIds = new LinkedHashMap<>(); // Least recently used key first.
    private int lastChosenId;

    /** Returns the key's worker. If that worker is much busier than another, the key moves to the least busy. */
    int choose(int key, List<Candidate> open) {
        int fewest = open.stream().mapToInt(Candidate::numJobs).min().orElseThrow();
        Integer usual = workerIds.remove(key);
        int id = open.stream()
                .filter(worker -> usual != null && worker.id() == usual && worker.numJobs() <= 2 * fewest + SLACK_JOBS)
                .findFirst()
                .orElseGet(() -> nextOf(open.stream().filter(worker -> worker.numJobs() == fewest).toList()))
                .id();
        workerIds.put(key, id);
        if (workerIds.size() > MAX_KEYS) {
            workerIds.remove(workerIds.keySet().iterator().next());
        }
        return id;
    }

    /** Breaks ties round-robin. Otherwise every key on a quiet server would settle on the first worker. */
    private Candidate nextOf(List<Candidate> tied) {
        Candidate next = tied.stream()
                .min(comparingInt(worker -> Math.floorMod(worker.id() - lastChosenId - 1, Integer.MAX_VALUE)))
                .orElseThrow();
        lastChosenId = next.id();
        return next;
    }
}
