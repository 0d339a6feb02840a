package headrace.wlm;

import static java.util.Comparator.comparing;
import static java.util.Comparator.comparingInt;

import headrace.wlm.frames.Device;
import java.util.ArrayList;
import java.util.List;
import java.util.stream.Stream;

/** A model's workers on one device, with the limits on their number. */
public final class WorkerGroup {
    /** The fewest and the most workers. */
    public record Limits(int min, int max) {}

    final List<Worker> workers = new ArrayList<>();
    Limits limits;
    private final Device device;

    WorkerGroup(Device device, Limits limits) {
        this.device = device;
        this.limits = limits;
    }

    public Device device() {
        return device;
    }

    public Limits limits() {
        return limits;
    }

    public List<Worker> workers() {
        return List.copyOf(workers);
    }

    int count(Worker.State state) {
        return (int) workers.stream().filter(worker -> worker.state() == state).count();
    }

    /** The number of workers that are loading or ready. */
    int size() {
        return workers.size() - count(Worker.State.UNLOADING);
    }

    /** As many as are above the minimum: idle ones first, and of those the ones that were used longest ago. */
    Stream<Worker> spareWorkers() {
        return workers.stream().filter(worker -> worker.state() != Worker.State.UNLOADING)
                .sorted(comparing((Worker worker) -> !worker.isIdle()).thenComparingLong(Worker::lastUsedMillis))
                .limit(Math.max(0, size() - limits.min()));
    }

    /** Retires the workers above the maximum, and of the idle ones above the minimum. */
    void shrink(int idleSeconds) {
        while (size() > limits.max()) {
            workers.stream()
                    .filter(worker -> worker.state() != Worker.State.UNLOADING)
                    .min(comparingInt(worker -> worker.hasLoaded() ? worker.numJobs() : -1))
                    .orElseThrow()
                    .retire();
        }
        for (Worker worker : workers) {
            if (count(Worker.State.READY) > limits.min() && worker.isIdleFor(idleSeconds)) {
                worker.retire();
            }
        }
    }
}
