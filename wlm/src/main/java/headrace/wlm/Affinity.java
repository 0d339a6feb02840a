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

    private final Map<Integer, Integer> workerIds = new LinkedHashMap<>(); // The longest unused key first.
    private int lastChosenId;

    /** The key's worker, unless that is much busier than another. Then the key moves, as its history does. */
    int choose(int key, List<Candidate> open) {
        int fewest = open.stream().mapToInt(Candidate::numJobs).min().orElseThrow();
        Integer usual = workerIds.remove(key);
        int id = open.stream()
                .filter(each -> usual != null && each.id() == usual && each.numJobs() <= 2 * fewest + SLACK_JOBS)
                .findFirst()
                .orElseGet(() -> nextOf(open.stream().filter(each -> each.numJobs() == fewest).toList()))
                .id();
        workerIds.put(key, id);
        if (workerIds.size() > MAX_KEYS) {
            workerIds.remove(workerIds.keySet().iterator().next());
        }
        return id;
    }

    /** Equals take turns, or on a quiet server every key would settle on the first. */
    private Candidate nextOf(List<Candidate> equals) {
        Candidate next = equals.stream()
                .min(comparingInt(each -> Math.floorMod(each.id() - lastChosenId - 1, Integer.MAX_VALUE)))
                .orElseThrow();
        lastChosenId = next.id();
        return next;
    }
}
