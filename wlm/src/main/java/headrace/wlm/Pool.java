package headrace.wlm;

import static java.util.Comparator.comparingInt;

import headrace.wlm.WorkerGroup.Limits;
import headrace.wlm.frames.Device;
import headrace.wlm.frames.FromWorker.Cause;
import headrace.wlm.frames.FromWorker.LoadFailed;
import headrace.wlm.frames.FromWorker.Prepared;
import headrace.wlm.frames.FromWorker.Ready;
import headrace.wlm.frames.PoolPlan;
import headrace.wlm.frames.ToWorker;
import io.vertx.core.Future;
import io.vertx.core.Promise;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import java.util.function.Consumer;
import java.util.stream.IntStream;
import java.util.stream.Stream;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Keeps the right number of a model's workers running on each of its devices. */
final class Pool implements Worker.Owner {
    private static final Logger LOG = LoggerFactory.getLogger(Pool.class);

    private final ModelSource source;
    private final Prepared prepared;
    private final PoolPlan plan;
    private final Host host;
    private final Totals totals;
    private final Runnable onRoom;
    private final Consumer<Job> onSurvivor;
    private final List<WorkerGroup> groups;
    private final RestartPolicy restarts;
    private final Adapters adapters;
    private final Affinity affinity = new Affinity();
    private final Promise<Void> started = Promise.promise();
    private final Promise<Void> failed = Promise.promise();
    private Promise<Void> resized = started;
    private Integer maxModelLen;
    private int lastWorkerId;
    private long lastClaimedBytes;
    private boolean isStopped;

    Pool(ModelSource source, Prepared prepared, Host host, Totals totals, Runnable onRoom, Consumer<Job> onSurvivor) {
        this.source = source;
        this.prepared = prepared;
        this.plan = prepared.pool();
        this.host = host;
        this.totals = totals;
        this.onRoom = onRoom;
        this.onSurvivor = onSurvivor;
        this.restarts = new RestartPolicy(plan.retryThreshold());
        this.adapters = new Adapters(Objects.requireNonNullElse(plan.adapters(), Map.of()), this::workers);
        Limits limits = new Limits(plan.minWorkers(), plan.maxWorkers());
        this.groups = plan.devices().stream().map(device -> new WorkerGroup(device, limits)).toList();
    }

    /** With a minimum of zero it completes at once. */
    Future<Void> start() {
        host.memory().join(this);
        adjust(false);
        return started.future();
    }

    /** Completes when the model has failed for good. */
    Future<Void> failed() {
        return failed.future();
    }

    Future<?> stop() {
        isStopped = true;
        resized.tryFail(new LoadException(source.label() + " was stopped while it loaded."));
        host.memory().stopWaiting(this);
        return Future.all(workers().toList().stream().map(Worker::kill).toList())
                .onComplete(ignored -> host.memory().leave(this));
    }

    /** Completes when the minimum is running. If a new worker does not load, the old limits return. */
    Future<Void> resize(Map<WorkerGroup, Limits> wanted) {
        if (resized.future().isComplete()) {
            resized = Promise.promise();
            for (WorkerGroup group : groups) {
                Limits before = group.limits;
                resized.future().onFailure(error -> group.limits = before);
            }
        }
        wanted.forEach((group, limits) -> group.limits = limits);
        adjust(false);
        return resized.future();
    }

    /** To be called several times a second. A device loads one worker at a time, so that each sees the memory left. */
    void adjust(boolean hasBacklog) {
        if (isStopped) {
            return;
        }
        groups.forEach(group -> group.shrink(plan.idleSeconds()));
        workers().toList().forEach(Worker::watch);
        if (workers().anyMatch(worker -> worker.cacheBytes() > 0)) {
            Optional<Long> surplus = host.memory().surplusFor(this);
            workers().forEach(worker -> worker.limitCache(surplus));
        }
        if (!restarts.allowsStart(host.clock().millis()) || !grow(hasBacklog)) {
            host.memory().stopWaiting(this);
        }
        if (isWhole()) {
            resized.tryComplete();
        }
    }

    /** True if a worker waits for memory. A lost worker's replacement takes its place without asking. */
    private boolean grow(boolean hasBacklog) {
        boolean waits = false;
        for (WorkerGroup group : groups) {
            boolean lacksOne = group.size() < group.limits.min() && group.count(Worker.State.LOADING) == 0;
            if (lacksOne && !isStopped && resized.future().isComplete()) {
                add(group);
            } else if (lacksOne && !isStopped) {
                waits |= addInTurn(group);
            }
        }
        Optional<WorkerGroup> smallest =
                groups.stream().filter(group -> group.size() < group.limits.max()).min(comparingInt(WorkerGroup::size));
        if (waits || isStopped || !hasBacklog || count(Worker.State.LOADING) > 0 || smallest.isEmpty()) {
            return waits;
        }
        if (count(Worker.State.READY) == 0) {
            return addInTurn(smallest.get());
        }
        smallest.filter(ignored -> host.memory().hasRoomFor(this)).ifPresent(this::add);
        return false;
    }

    /** True if it has to wait. */
    private boolean addInTurn(WorkerGroup group) {
        MemoryBudget.Verdict verdict = host.memory().ask(this);
        if (verdict == MemoryBudget.Verdict.NOW) {
            add(group);
        } else if (verdict == MemoryBudget.Verdict.NO) {
            long free = Math.max(0, host.memory().freeFor(this).orElseThrow());
            onShortage(new LoadFailed("There is too little memory: a worker needs %d MiB, and the others leave %d MiB."
                    .formatted(neededBytes() >> 20, free >> 20), Cause.MEMORY));
        }
        return verdict == MemoryBudget.Verdict.SOON;
    }

    /** It may pass, so it fails only a load or a resize that somebody waits for. */
    private void onShortage(LoadFailed failure) {
        if (!resized.tryFail(new LoadException(failure))) {
            LOG.warn("{}: {} Its requests wait.", source.label(), failure.message());
            restarts.recordShortage(host.clock().millis());
        }
    }

    /** No worker runs or loads, because the last try found too little memory. */
    boolean isShortOfMemory() {
        return restarts.isShortOfMemory() && workers().findAny().isEmpty();
    }

    String label() {
        return source.label();
    }

    /** For one more worker. */
    long neededBytes() {
        return Math.max(plan.memory().workerBytes() + plan.memory().cacheBytes(), lastClaimedBytes);
    }

    /** A lost worker's memory stays the model's while its replacement waits to start. */
    long heldForReplacements() {
        int numLost = groups.stream().mapToInt(group -> Math.max(0, group.limits.min() - group.size())).sum();
        return resized.future().isComplete() && !isStopped ? numLost * neededBytes() : 0;
    }

    Stream<Worker> spareWorkers() {
        return groups.stream().flatMap(WorkerGroup::spareWorkers);
    }

    boolean isWhole() {
        return groups.stream().allMatch(group ->
                group.workers.stream().filter(Worker::answers).count() >= group.limits.min());
    }

    Optional<Worker> leastBusy() {
        return workers().filter(Worker::hasRoom).min(comparingInt(Worker::numJobs));
    }

    /** The caller guarantees that some worker has room. */
    Worker workerFor(int cacheKey) {
        List<Affinity.Candidate> open = workers().filter(Worker::hasRoom)
                .map(worker -> new Affinity.Candidate(worker.id(), worker.numJobs()))
                .toList();
        int id = affinity.choose(cacheKey, open);
        return workers().filter(worker -> worker.id() == id).findFirst().orElseThrow();
    }

    PoolPlan plan() {
        return plan;
    }

    Adapters adapters() {
        return adapters;
    }

    List<WorkerGroup> groups() {
        return groups;
    }

    Stream<Worker> workers() {
        return groups.stream().flatMap(group -> group.workers.stream());
    }

    Integer maxModelLen() {
        return maxModelLen;
    }

    @Override
    public void onLoaded(Worker worker, Ready ready) {
        maxModelLen = ready.maxModelLen();
        lastClaimedBytes = worker.claimedBytes();
        String where = ready.node() == null ? "" : " on " + ready.node();
        LOG.info("{}: worker {} has loaded, with pid {}{}", source.label(), worker.id(), ready.pid(), where);
        Runnable open = () -> {
            worker.open();
            restarts.recordLoad();
            onRoom.run();
            adjust(false);
        };
        adapters.registerAllOn(worker, !started.future().isComplete(), open)
                .onFailure(error -> worker.abandon(error.getMessage()));
    }

    @Override
    public void onRoom() {
        onRoom.run();
    }

    @Override
    public void onExit(Worker worker, LoadFailed failure, List<Job> survivors, List<Long> culpritsCrashes, long now) {
        groups.forEach(group -> group.workers.remove(worker));
        survivors.forEach(onSurvivor);
        restarts.forgive(culpritsCrashes);
        if (failure == null || isStopped) {
            return;
        }
        if (failure.cause() == Cause.MEMORY) { // The budget knows neither a GPU's memory nor other programs.
            Device device = worker.device();
            if (host.memory().evict(this, other -> other.isIdle() && other.device().sharesMemoryWith(device))) {
                restarts.recordShortage(now);
            } else {
                onShortage(failure);
            }
        } else if (!resized.future().isComplete() && (resized == started || !worker.hasLoaded())) {
            resized.fail(new LoadException(failure));
        } else if (worker.hasLoaded()
                ? restarts.survivesCrash(now)
                : restarts.survivesFailedLoad(now, count(Worker.State.READY) > 0)) {
            LOG.warn("{}: {}. It will be replaced. Requests to carry on: {}",
                    source.label(), failure.message(), survivors.size());
            totals.numRestarts++;
            onRoom.run();
            adjust(false);
        } else {
            String why = worker.hasLoaded() ? "That is more crashes than retry_threshold" : "No worker loads any more";
            LOG.error("{}: {}. {}, so the model has failed.", source.label(), failure.message(), why);
            failed.tryComplete();
        }
    }

    private void add(WorkerGroup group) {
        int most = groups.stream().mapToInt(other -> other.limits.max()).sum();
        int place = IntStream.iterate(0, n -> n + 1).filter(n -> workers().noneMatch(worker -> worker.place() == n))
                .findFirst()
                .orElseThrow();
        // A larger maximum gives each new worker less memory, and a request must fit whichever worker takes it.
        Integer siblingsLength = workers().anyMatch(Worker::hasLoaded) ? maxModelLen : null;
        ToWorker.Load load = new ToWorker.Load(ToWorker.PROTOCOL_VERSION, source.name(), source.version(),
                prepared.plan(), group.device(), most, place, siblingsLength,
                host.memory().freeFor(this).map(free -> Math.max(free, neededBytes())).orElse(null));
        group.workers.add(new Worker(++lastWorkerId, load, neededBytes(), plan, host, totals, this));
    }

    private int count(Worker.State state) {
        return groups.stream().mapToInt(group -> group.count(state)).sum();
    }
}
