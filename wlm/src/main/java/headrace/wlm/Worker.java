package headrace.wlm;

import headrace.wlm.frames.Device;
import headrace.wlm.frames.FromWorker;
import headrace.wlm.frames.FromWorker.AdapterChanged;
import headrace.wlm.frames.FromWorker.BodyPart;
import headrace.wlm.frames.FromWorker.Cause;
import headrace.wlm.frames.FromWorker.End;
import headrace.wlm.frames.FromWorker.Head;
import headrace.wlm.frames.FromWorker.Heartbeat;
import headrace.wlm.frames.FromWorker.LoadFailed;
import headrace.wlm.frames.FromWorker.Ready;
import headrace.wlm.frames.PoolPlan;
import headrace.wlm.frames.ToWorker.Batch;
import headrace.wlm.frames.ToWorker.Cancel;
import headrace.wlm.frames.ToWorker.ChangeAdapter;
import headrace.wlm.frames.ToWorker.LimitCache;
import headrace.wlm.frames.ToWorker.Load;
import io.vertx.core.Future;
import io.vertx.core.Promise;
import java.time.Instant;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.stream.Stream;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Tracks the jobs that one worker holds. A job counts until its End, even after it is cancelled. */
public final class Worker {
    /** Only a worker that is READY is given jobs. */
    public enum State {
        LOADING,
        READY,
        UNLOADING
    }

    interface Owner {
        /** The worker gets no requests until it is opened. */
        void onLoaded(Worker worker, Ready ready);

        void onRoom();

        /** {@code failure} is null if the worker was retired. The {@code survivors} need another worker. */
        void onExit(Worker worker, LoadFailed failure, List<Job> survivors, List<Long> culpritsCrashes, long now);
    }

    private static final Logger LOG = LoggerFactory.getLogger(Worker.class);
    private static final long CACHE_STEP_BYTES = 8 << 20;
    private static final int SILENT_MILLIS = 5000; // Python may hold up its own heartbeat for a second or two.
    private static final int STUCK_SECONDS = 60;
    private static final int FROZEN_SECONDS = 30;
    private static final String STOPPED = "The worker stopped before it answered.";

    private final int id;
    private final Load firstFrame;
    private final long neededBytes;
    private final long launchedMillis;
    private final Instant startTime = Instant.now();
    private final PoolPlan plan;
    private final Clock clock;
    private final Totals totals;
    private final Owner owner;
    private final Launcher.Link link;
    private final Map<Long, Job> jobs = new LinkedHashMap<>();
    private State state = State.LOADING;
    private Ready ready;
    private LoadFailed failure;
    private Job.Failure jobFailure = Job.Failure.WORKER_LOST;
    private Heartbeat load = new Heartbeat(0, 0, 0, 0, 0, 0, 0, 0, 0);
    private Future<Void> client = Future.succeededFuture();
    private Promise<AdapterChanged> adapterChange; // Null unless a ChangeAdapter awaits its answer.
    private boolean isRetired;
    private long lastProgress;
    private long lastFrame;
    private long openedMillis;
    private long cacheLimit = Long.MAX_VALUE;

    Worker(int id, Load firstFrame, long neededBytes, PoolPlan plan, Host host, Totals totals, Owner owner) {
        this.id = id;
        this.firstFrame = firstFrame;
        this.neededBytes = neededBytes;
        this.plan = plan;
        this.clock = host.clock();
        this.totals = totals;
        this.owner = owner;
        this.launchedMillis = clock.millis();
        this.lastProgress = launchedMillis;
        this.link = host.launcher().launch(plan.python(), plan.environment(), firstFrame, this::onFrame, this::onExit);
    }

    public int id() {
        return id;
    }

    public Instant startTime() {
        return startTime;
    }

    public State state() {
        return state;
    }

    /** Ready, and not seemingly frozen or stuck. */
    public boolean answers() {
        return state == State.READY && !hasNotBeatenFor(SILENT_MILLIS) && !(ready.beats() && isStuckFor(STUCK_SECONDS));
    }

    public int numJobs() {
        return jobs.size();
    }

    public Heartbeat load() {
        return load;
    }

    /** Empty until the worker has loaded. */
    public Optional<Ready> ready() {
        return Optional.ofNullable(ready);
    }

    Stream<Job> jobs() {
        return jobs.values().stream();
    }

    int place() {
        return firstFrame.place();
    }

    Device device() {
        return firstFrame.device();
    }

    /** The main memory that it cannot give up. */
    long claimedBytes() {
        return hasLoaded() ? Math.max(plan.memory().workerBytes(), ready.residentBytes()) + cacheBytes() : neededBytes;
    }

    long cacheBytes() {
        return hasLoaded() ? Math.max(ready.cacheBytes(), load.cacheBytes()) : 0;
    }

    long lastUsedMillis() {
        return lastProgress;
    }

    boolean isIdle() {
        return state == State.READY && !isBusy();
    }

    /** It has served for as long as it took to load, so that models which take turns spend half their time serving. */
    boolean hasHadItsTurn() {
        return state == State.READY && clock.millis() - openedMillis >= openedMillis - launchedMillis;
    }

    void makeRoomFor(String other) {
        LOG.info("{}: worker {} stops, to leave its memory to {}", firstFrame.modelName(), id, other);
        retire();
    }

    /** Lets its KV cache grow by that much, or if it is empty, to its full size. */
    void limitCache(Optional<Long> surplusBytes) {
        long limit = surplusBytes.map(surplus -> cacheBytes() + surplus).orElse(Long.MAX_VALUE);
        if (cacheBytes() > 0 && state == State.READY && Math.abs(limit - cacheLimit) > CACHE_STEP_BYTES) {
            cacheLimit = limit;
            link.send(new LimitCache(limit));
        }
    }

    boolean hasLoaded() {
        return ready != null;
    }

    boolean isBusy() {
        return !jobs.isEmpty() || adapterChange != null;
    }

    boolean hasRoom() {
        return answers()
                && (ready.isSerial() ? !isBusy() : jobs.size() < ready.capacity())
                && jobs.values().stream().noneMatch(Job::isSuspect);
    }

    boolean canTrySuspect() {
        return hasRoom() && !hasOrdinaryJobs();
    }

    boolean hasOrdinaryJobs() {
        return jobs.values().stream().anyMatch(job -> !job.isCleared() && !job.isSuspect());
    }

    /** How many jobs to send to this worker in one Batch. */
    int batchSize() {
        return Math.min(ready.batchSize(), ready.capacity() - jobs.size());
    }

    boolean isIdleFor(int seconds) {
        return isIdle() && isSilentFor(seconds);
    }

    void submit(List<Job> batch) {
        lastProgress = isBusy() ? lastProgress : clock.millis();
        batch.forEach(job -> jobs.put(job.id(), job));
        batch.forEach(job -> job.listener().onWorker(this));
        link.send(batch.size() == 1 ? batch.get(0).submit() : new Batch(batch.stream().map(Job::submit).toList()));
    }

    /** Fails if the worker stops first. The caller waits for the answer before it sends another change. */
    Future<AdapterChanged> changeAdapter(ChangeAdapter change) {
        if (state == State.UNLOADING) {
            return Future.failedFuture(STOPPED);
        }
        lastProgress = isBusy() ? lastProgress : clock.millis();
        adapterChange = Promise.promise();
        link.send(change);
        return adapterChange.future();
    }

    void cancel(Job job) {
        if (jobs.containsKey(job.id())) {
            job.neverReplay();
            link.send(new Cancel(job.id()));
        }
    }

    void open() {
        openedMillis = clock.millis();
        state = state == State.LOADING ? State.READY : state;
    }

    void abandon(String message) {
        failure = new LoadFailed(message, Cause.OTHER);
        kill();
    }

    /** The worker takes no more jobs, and is killed once its current jobs have ended. */
    void retire() {
        state = State.UNLOADING;
        isRetired = true;
    }

    /** Enforces the timeouts, and stops an idle retired worker. To be called several times a second. */
    void watch() {
        if (isRetired && !isBusy()) {
            kill();
        } else if (!hasLoaded() && isSilentFor(plan.loadSeconds())) {
            giveUp("did not load within option.model_loading_timeout, " + plan.loadSeconds());
        } else if (isStuckFor(plan.predictSeconds())) {
            giveUp("made no progress within option.predict_timeout, " + plan.predictSeconds());
        } else if (hasNotBeatenFor(1000L * Math.min(FROZEN_SECONDS, plan.predictSeconds()))) {
            giveUp("has been frozen for " + Math.min(FROZEN_SECONDS, plan.predictSeconds()));
        }
    }

    Future<Void> kill() {
        state = State.UNLOADING;
        return link.kill();
    }

    private void giveUp(String reason) {
        jobFailure = Job.Failure.TIMED_OUT;
        abandon("The worker " + reason + " s");
    }

    private boolean isSilentFor(int seconds) {
        return clock.millis() - lastProgress >= 1000L * seconds;
    }

    private boolean isStuckFor(int seconds) {
        return isBusy() && client.isComplete() && isSilentFor(seconds);
    }

    private boolean hasNotBeatenFor(long millis) {
        return hasLoaded() && ready.beats() && client.isComplete() && clock.millis() - lastFrame >= millis;
    }

    private void onFrame(FromWorker frame) {
        lastFrame = clock.millis();
        if (!(frame instanceof Heartbeat beat) || (beat.numSteps() != load.numSteps() && isBusy())) {
            lastProgress = clock.millis();
        }
        if (frame instanceof BodyPart part) {
            onBodyPart(part);
        } else if (frame instanceof Head head) {
            jobs.get(head.requestId()).listener().onHead(head);
        } else if (frame instanceof End end) {
            jobs.remove(end.requestId()).listener().onEnd(end);
            owner.onRoom();
        } else if (frame instanceof Heartbeat heartbeat) {
            totals.add(load, heartbeat);
            load = heartbeat;
        } else if (frame instanceof AdapterChanged answer) {
            Promise<AdapterChanged> answered = adapterChange;
            adapterChange = null; // First, because completing the promise may send the next change.
            answered.complete(answer);
            owner.onRoom();
        } else if (frame instanceof Ready announced) {
            ready = announced;
            owner.onLoaded(this, announced);
        } else {
            failure = (LoadFailed) frame;
        }
    }

    /** A worker that serves one request at a time can wait for its client. A shared worker must not. */
    private void onBodyPart(BodyPart part) {
        boolean waits = ready.capacity() == 1 || (ready.isSerial() && jobs.size() == 1);
        Job job = jobs.get(part.requestId());
        if (part.numTokens() > 0) {
            job.listener().onTokens(part.numTokens());
        }
        if (part.history().length > 0) {
            job.listener().onHistory(part.history());
        }
        if (job.record(part.progress())) {
            owner.onRoom();
        }
        Future<Void> caughtUp = part.data().length == 0
                ? Future.succeededFuture()
                : job.listener().onBodyPart(part.data(), waits);
        if (waits && !caughtUp.isComplete()) {
            client = caughtUp.onComplete(ignored -> {
                lastProgress = clock.millis();
                lastFrame = lastProgress;
            });
            link.pauseUntil(caughtUp);
        }
    }

    private void onExit(String reason) {
        List<Job> lost = List.copyOf(jobs.values());
        boolean isExpected = isRetired && !isBusy();
        jobs.clear();
        state = State.UNLOADING;
        failure = isExpected || failure != null ? failure : new LoadFailed("The worker " + reason, Cause.OTHER);
        boolean isGuilty = lost.size() == 1 && lost.get(0).isSuspect() && adapterChange == null;
        List<Long> jobsCrashes = isGuilty ? List.copyOf(lost.get(0).crashTimes()) : List.of();
        long now = clock.millis();
        List<Job> survivors =
                lost.stream().filter(job -> job.survivesCrash(now) && ready.repeats() && !isGuilty).toList();
        owner.onExit(this, failure, survivors, jobsCrashes, now);
        lost.stream().filter(job -> !survivors.contains(job)).forEach(job -> job.listener().onFailure(jobFailure));
        if (adapterChange != null) {
            adapterChange.fail(STOPPED);
        }
    }
}
