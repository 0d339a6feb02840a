package headrace.wlm;

import headrace.wlm.frames.FromWorker;
import headrace.wlm.frames.FromWorker.LoadFailed;
import headrace.wlm.frames.FromWorker.Prepared;
import headrace.wlm.frames.PoolPlan;
import headrace.wlm.frames.ToWorker;
import headrace.wlm.frames.ToWorker.Prepare;
import io.vertx.core.Future;
import io.vertx.core.Promise;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import java.util.function.Predicate;
import java.util.stream.Stream;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Feeds one model's bounded queue to its workers. Only the event loop may call it. */
public final class Model {
    /** Requests are queued in every state but the last. */
    public enum State {
        LOADING,
        READY,
        RECOVERING,
        FAILED
    }

    private static final Logger LOG = LoggerFactory.getLogger(Model.class);
    private static final int TICK_MILLIS = 100;
    private static final int QUEUE_SIZE_UNTIL_PREPARED = 1000;

    private final ModelSource source;
    private final Host host;
    private final Totals totals;
    private final JobQueue queue = new JobQueue();
    private final Promise<Void> started = Promise.promise();
    private final Promise<Void> failed = Promise.promise();
    private final Promise<Void> stopped = Promise.promise();
    private Launcher.Link preparation;
    private Pool pool;
    private boolean isDraining;
    private boolean isStopped;
    private boolean awaitsBatch;

    Model(ModelSource source, Host host, Totals totals) {
        this.source = source;
        this.host = host;
        this.totals = totals;
        started.future().onFailure(ignored -> stop());
    }

    /** Completes when the minimum of workers is ready, or fails with a LoadException. The models split memory. */
    Future<Void> start(int numModels) {
        if (!isStopped) {
            LOG.info("Loading {}", source.label());
            Prepare prepare = new Prepare(
                    ToWorker.PROTOCOL_VERSION, name(), source.url(), source.defaults(), source.overrides(), numModels);
            preparation = host.launcher().launch(host.python(), Map.of(), prepare, this::onPrepared, reason -> {
                if (pool == null) {
                    started.tryFail(new LoadException("The Python step that prepares " + name() + " " + reason));
                }
            });
        }
        return started.future();
    }

    /** Answers the queued and running jobs, and then stops the model. */
    Future<Void> drain() {
        isDraining = true;
        return started.future().isComplete() ? stopped.future() : stop();
    }

    /** Fails every job, and completes when the processes are gone. */
    Future<Void> stop() {
        if (!isStopped) {
            isStopped = true;
            started.tryFail(new LoadException(source.label() + " was stopped while it loaded."));
            take(queue.size(), job -> true).forEach(job -> job.listener().onFailure(Job.Failure.MODEL_UNAVAILABLE));
            Future<?> prepared = preparation == null ? Future.succeededFuture() : preparation.kill();
            Future.all(prepared, pool == null ? prepared : pool.stop()).onComplete(ignored -> stopped.complete());
        }
        return stopped.future();
    }

    /** Empty unless it has failed to start. */
    Optional<Throwable> startFailure() {
        return Optional.ofNullable(started.future().cause());
    }

    /** Completes if the model fails for good, after it has started. */
    Future<Void> failed() {
        return failed.future();
    }

    public void submit(Job job) {
        if (isStopped) {
            job.listener().onFailure(Job.Failure.MODEL_UNAVAILABLE);
            return;
        }
        Optional<Job> refused = isQueueFull() ? queue.evictFor(job, running()).or(() -> Optional.of(job))
                : Optional.empty();
        refused.ifPresent(loser -> loser.listener().onFailure(Job.Failure.QUEUE_FULL));
        if (refused.filter(job::equals).isEmpty()) {
            queue.add(job, host.clock().millis());
            dispatch();
        }
    }

    /** Does nothing if the job has ended. */
    public void cancel(Job job) {
        if (!queue.remove(job)) {
            workers().forEach(worker -> worker.cancel(job));
        } else {
            job.listener().onEnd(FromWorker.End.NOTHING);
        }
    }

    /** Only for a model that has started. Completes when the new minimum is running. */
    public Future<Void> scale(Map<WorkerGroup, WorkerGroup.Limits> limits) {
        return pool.resize(limits);
    }

    public State state() {
        if (isStopped) {
            return State.FAILED;
        }
        if (!started.future().isComplete()) {
            return State.LOADING;
        }
        return pool.isWhole() ? State.READY : State.RECOVERING;
    }

    public boolean canAnswer() {
        return state() == State.READY || state() == State.RECOVERING;
    }

    /** False while its requests wait for a lost worker's replacement. */
    public boolean hasWorker() {
        return state() == State.READY || (state() == State.RECOVERING && workers().anyMatch(Worker::answers));
    }

    public ModelSource source() {
        return source;
    }

    public String name() {
        return source.name();
    }

    /** The name that OpenAI's clients know it by. */
    public String servedName() {
        return plan().map(PoolPlan::servedName).orElse(name());
    }

    public Optional<PoolPlan> plan() {
        return Optional.ofNullable(pool).map(Pool::plan);
    }

    /** Empty if the model takes no adapters. */
    public Optional<Adapters> adapters() {
        return plan().map(PoolPlan::adapters).map(ignored -> pool.adapters());
    }

    public Set<String> adapterNames() {
        return adapters().map(adapters -> adapters.registered().keySet()).orElse(Set.of());
    }

    public Optional<Integer> maxModelLen() {
        return Optional.ofNullable(pool).map(Pool::maxModelLen);
    }

    public List<WorkerGroup> groups() {
        return pool == null ? List.of() : pool.groups();
    }

    public Stream<Worker> workers() {
        return pool == null ? Stream.empty() : pool.workers();
    }

    public int numQueued() {
        return queue.size();
    }

    private void onPrepared(FromWorker frame) {
        if (!(frame instanceof Prepared prepared)) {
            started.tryFail(new LoadException((LoadFailed) frame));
        } else if (!isStopped) {
            pool = new Pool(source, prepared, host, totals, this::dispatch, this::requeue);
            pool.failed().onSuccess(ignored -> {
                stop();
                failed.complete();
            });
            pool.start().onFailure(started::tryFail).onSuccess(ignored -> {
                LOG.info("{} is ready", source.label());
                started.complete();
            });
            host.clock().after(TICK_MILLIS, this::tick);
        }
    }

    private void tick() {
        if (isDraining && queue.isEmpty() && workers().noneMatch(Worker::isBusy)) {
            stop();
        } else if (!isStopped) {
            dispatch(); // A silent worker may have spoken again.
            pool.adjust(hasBacklog());
            if (pool.isShortOfMemory()) {
                queue.takeOlderThan(host.clock().millis() - 1000L * pool.plan().predictSeconds())
                        .forEach(job -> job.listener().onFailure(Job.Failure.NO_MEMORY));
            }
            host.clock().after(TICK_MILLIS, this::tick);
        }
    }

    /** Jobs wait in the queue because no worker has room, or they wait inside every worker. */
    private boolean hasBacklog() {
        return queue.isEmpty()
                ? running().findAny().isPresent() && workers().allMatch(worker -> worker.load().numWaiting() > 0)
                : pool.leastBusy().isEmpty();
    }

    /** A suspect needs a worker without ordinary jobs, so no ordinary job starts until some worker has none. */
    private void dispatch() {
        while (pool != null && !queue.isEmpty()) {
            Optional<Worker> worker = pool.leastBusy();
            if (worker.isEmpty()) {
                return;
            }
            boolean hasSuspect = queue.jobs().anyMatch(Job::isSuspect);
            Optional<Worker> free = hasSuspect ? workers().filter(Worker::canTrySuspect).findFirst() : Optional.empty();
            boolean isHeld = hasSuspect && workers().allMatch(Worker::hasOrdinaryJobs);
            if (free.isPresent()) {
                free.get().submit(take(1, Job::isSuspect));
            } else if (isHeld || waitsToFill(worker.get().batchSize()) || queue.jobs().allMatch(Job::isSuspect)) {
                return;
            } else {
                List<Job> jobs = take(worker.get().batchSize(), job -> !job.isSuspect());
                jobs.get(0).cacheKey().map(pool::workerFor).orElse(worker.get()).submit(jobs);
            }
        }
    }

    /** The job was admitted before its worker died, so the queue's bound does not apply. */
    private void requeue(Job job) {
        if (isStopped) {
            job.listener().onFailure(Job.Failure.MODEL_UNAVAILABLE);
        } else {
            queue.add(job, host.clock().millis());
        }
    }

    private boolean waitsToFill(int batchSize) {
        long waited = host.clock().millis() - queue.oldestMillis();
        long left = pool.plan().batchDelayMillis() - waited;
        if (queue.size() >= batchSize || left <= 0 || isQueueFull()) {
            return false;
        }
        if (!awaitsBatch) {
            awaitsBatch = true;
            host.clock().after(left, () -> {
                awaitsBatch = false;
                dispatch();
            });
        }
        return true;
    }

    private boolean isQueueFull() {
        int numRequests = queue.size() + workers().mapToInt(Worker::numJobs).sum();
        return queue.size() >= plan().map(PoolPlan::queueSize).orElse(QUEUE_SIZE_UNTIL_PREPARED)
                || numRequests >= plan().map(PoolPlan::maxRequests).orElse(Integer.MAX_VALUE);
    }

    private List<Job> take(int most, Predicate<Job> isEligible) {
        return queue.take(most, isEligible, running());
    }

    private Stream<Job> running() {
        return workers().flatMap(Worker::jobs);
    }
}
