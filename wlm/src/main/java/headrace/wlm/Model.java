package headrace.wlm;

import static java.util.Comparator.comparingInt;

import headrace.wlm.frames.FromWorker;
import headrace.wlm.frames.FromWorker.End;
import headrace.wlm.frames.FromWorker.Heartbeat;
import headrace.wlm.frames.FromWorker.LoadFailed;
import headrace.wlm.frames.FromWorker.Prepared;
import headrace.wlm.frames.FromWorker.Ready;
import headrace.wlm.frames.ToWorker;
import headrace.wlm.frames.ToWorker.Load;
import headrace.wlm.frames.ToWorker.Prepare;
import headrace.wlm.settings.ConfigException;
import io.vertx.core.Future;
import io.vertx.core.Promise;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.function.BiConsumer;
import java.util.function.ToLongFunction;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Feeds one model's bounded queue to its workers, replacing those that die. For the event loop alone. */
public final class Model {
    /** Requests are queued in every state but the last. */
    public enum State {
        LOADING,
        READY,
        RECOVERING,
        FAILED
    }

    private static final Logger LOG = LoggerFactory.getLogger(Model.class);

    private final ModelSource source;
    private final Launcher launcher;
    private final BiConsumer<Duration, Runnable> timer;
    private final Map<Long, Job> queue = new LinkedHashMap<>();
    private final List<Worker> workers = new ArrayList<>();
    private final Promise<Void> started = Promise.promise();
    private final int numWorkers;
    private Launcher.Link preparation;
    private Load load;
    private Optional<Integer> maxModelLen = Optional.empty();
    private boolean isStopped;
    private long numRestarts;
    private long numPastPreemptions;
    private long numPromptTokens;
    private long numCachedTokens;
    private long numGeneratedTokens;

    public Model(ModelSource source, Launcher launcher, BiConsumer<Duration, Runnable> timer) {
        this.source = source;
        this.launcher = launcher;
        this.timer = timer;
        this.numWorkers = source.settings().count("minWorkers");
    }

    /** Completes when every worker is ready, or fails with a ConfigException. The server's models share memory. */
    public Future<Void> start(int numModels) {
        String directory = source.directory().map(Path::toString).orElse(null);
        Prepare prepare =
                new Prepare(ToWorker.PROTOCOL_VERSION, directory, source.settings().entries(), numWorkers, numModels);
        preparation = launcher.launch(prepare, this::onPrepared, reason -> {
            if (load == null) {
                failToStart("The Python step that prepares " + name() + " " + reason);
            }
        });
        return started.future();
    }

    /** Fails every job, and completes when the processes are gone. */
    public Future<?> stop() {
        isStopped = true;
        List<Job> queued = List.copyOf(queue.values());
        queue.clear();
        queued.forEach(job -> job.listener().onFailure(Job.Failure.MODEL_UNAVAILABLE));
        List<Future<Void>> exits = new ArrayList<>(List.copyOf(workers).stream().map(Worker::kill).toList());
        Optional.ofNullable(preparation).ifPresent(link -> exits.add(link.kill()));
        return Future.all(exits);
    }

    public void submit(Job job) {
        if (isStopped) {
            job.listener().onFailure(Job.Failure.MODEL_UNAVAILABLE);
        } else if (queue.size() >= source.settings().count("job_queue_size")) {
            job.listener().onFailure(Job.Failure.QUEUE_FULL);
        } else {
            queue.put(job.id(), job);
            dispatch();
        }
    }

    /** Does nothing if the job has ended. */
    public void cancel(Job job) {
        if (queue.remove(job.id()) == null) {
            workers.forEach(worker -> worker.cancel(job));
        }
    }

    public String name() {
        return source.name();
    }

    public Optional<Integer> maxModelLen() {
        return maxModelLen;
    }

    public State state() {
        if (isStopped) {
            return State.FAILED;
        }
        if (!started.future().isComplete()) {
            return State.LOADING;
        }
        return numLoadedWorkers() == numWorkers ? State.READY : State.RECOVERING;
    }

    public ModelStats stats() {
        return new ModelStats(
                queue.size(),
                workers.stream().mapToInt(Worker::numJobs).sum(),
                numLoadedWorkers(),
                sum(Heartbeat::numRunning),
                sum(Heartbeat::numUsedBlocks),
                sum(Heartbeat::numBlocks),
                sum(Heartbeat::numPreemptions) + numPastPreemptions,
                numRestarts,
                numPromptTokens,
                numCachedTokens,
                numGeneratedTokens);
    }

    private void onPrepared(FromWorker frame) {
        if (frame instanceof Prepared prepared) {
            load = new Load(ToWorker.PROTOCOL_VERSION, name(), source.settings().entries(), prepared.plan());
            for (int i = 0; i < numWorkers; i++) {
                new Seat().fill();
            }
        } else {
            failToStart(((LoadFailed) frame).message());
        }
    }

    private void failToStart(String message) {
        if (!isStopped) {
            stop();
            started.fail(new ConfigException(message));
        }
    }

    private void dispatch() {
        while (!queue.isEmpty()) {
            Optional<Worker> leastBusy = workers.stream().filter(Worker::hasRoom).min(comparingInt(Worker::numJobs));
            if (leastBusy.isEmpty()) {
                return;
            }
            leastBusy.get().submit(queue.remove(queue.keySet().iterator().next()));
        }
    }

    private int numLoadedWorkers() {
        return (int) workers.stream().filter(Worker::hasLoaded).count();
    }

    private long sum(ToLongFunction<Heartbeat> figure) {
        return workers.stream().map(Worker::load).mapToLong(figure).sum();
    }

    /** Keeps one worker running. */
    private final class Seat implements Worker.Owner {
        private int numFailedLoads;

        void fill() {
            if (!isStopped) {
                workers.add(new Worker(launcher, load, this));
            }
        }

        @Override
        public void onReady(Ready ready) {
            numFailedLoads = 0;
            maxModelLen = Optional.of(ready.maxModelLen());
            if (numLoadedWorkers() == numWorkers && !isStopped) {
                LOG.info("{} is ready", name());
                started.tryComplete();
            }
            dispatch();
        }

        @Override
        public void onJobEnd(End end) {
            numPromptTokens += end.numPromptTokens();
            numCachedTokens += end.numCachedTokens();
            numGeneratedTokens += end.numGeneratedTokens();
            dispatch();
        }

        @Override
        public void onExit(Worker worker, String reason) {
            workers.remove(worker);
            numPastPreemptions += worker.load().numPreemptions();
            if (isStopped || !started.future().isComplete()) {
                failToStart(reason);
                return;
            }
            numFailedLoads += worker.hasLoaded() ? 0 : 1;
            Optional<Duration> delay = RestartPolicy.delay(numFailedLoads, numLoadedWorkers());
            if (delay.isPresent()) {
                LOG.warn("{}: {}. Starting another.", name(), reason);
                numRestarts++;
                timer.accept(delay.get(), this::fill);
            } else {
                LOG.error("{}: {}. Giving up.", name(), reason);
                stop();
            }
        }
    }
}
