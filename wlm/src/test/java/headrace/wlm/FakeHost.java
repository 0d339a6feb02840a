package headrace.wlm;

import static java.util.stream.Collectors.joining;

import headrace.wlm.frames.Device;
import headrace.wlm.frames.FromWorker;
import headrace.wlm.frames.MemoryPlan;
import headrace.wlm.frames.ModelPlan;
import headrace.wlm.frames.PoolPlan;
import headrace.wlm.frames.ToWorker;
import io.vertx.core.Future;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.PriorityQueue;
import java.util.TreeMap;
import java.util.function.Consumer;

/** Workers and time that do only what a test tells them. */
final class FakeHost implements Clock {
    static final Device CPU = new Device("cpu", List.of());
    static final int BATCH_DELAY_MILLIS = 250;
    static final int IDLE_SECONDS = 60;
    static final int PREDICT_SECONDS = 20;
    static final int LOAD_SECONDS = 100;
    static final int RETRY_THRESHOLD = 2;

    private record Timer(long due, Runnable action) {}

    final List<Process> workers = new ArrayList<>();
    final List<String> heard = new ArrayList<>();
    final Map<Long, String> bodies = new HashMap<>();
    final Host host = new Host(this::launch, this, "python");
    Map<String, String> adapters;
    MemoryPlan memory = new MemoryPlan(0, 0, 0);
    int retryThreshold = RETRY_THRESHOLD;
    private final PriorityQueue<Timer> timers = new PriorityQueue<>(Comparator.comparingLong(Timer::due));
    private Process preparation;
    private long now;

    static ModelSource source(String name, String version) {
        return new ModelSource("/models/" + name, name, version, List.of(), List.of());
    }

    @Override
    public long millis() {
        return now;
    }

    @Override
    public void after(long millis, Runnable action) {
        timers.add(new Timer(now + millis, action));
    }

    void pass(long millis) {
        long end = now + millis;
        while (!timers.isEmpty() && timers.peek().due() <= end) {
            now = timers.peek().due();
            timers.poll().action().run();
        }
        now = end;
    }

    /** Answers the latest Prepare, with a queue of four. */
    Process prepare(int min, int max, Device... devices) {
        List<Device> places = devices.length == 0 ? List.of(CPU) : List.of(devices);
        PoolPlan pool = new PoolPlan("python", Map.of(), places, min, max,
                4, null, 1, BATCH_DELAY_MILLIS, IDLE_SECONDS, PREDICT_SECONDS, LOAD_SECONDS, retryThreshold, null,
                List.of(), adapters, List.of(), false, Map.of(), false, memory);
        ModelPlan plan = new ModelPlan("/tiny", List.of(), 1, 1, null, null);
        preparation.onFrame.accept(new FromWorker.Prepared(plan, pool));
        preparation.exit();
        return workers.isEmpty() ? null : last();
    }

    Process last() {
        return workers.get(workers.size() - 1);
    }

    Job submit(Model model, long id) {
        return submit(model, id, 0);
    }

    Job submit(Model model, long id, long priority) {
        return submit(model, id, priority, Optional.empty());
    }

    Job submit(Model model, long id, long priority, Optional<Integer> cacheKey) {
        return submit(model, id, priority, cacheKey, "");
    }

    Job submit(Model model, long id, long priority, Optional<Integer> cacheKey, String key) {
        ToWorker.Submit submit =
                new ToWorker.Submit(id, "/", "", Map.of(), new byte[0], 0, "", 0, new byte[0], key, new byte[0]);
        Job job = new Job(submit, priority, cacheKey, new Job.Listener() {
            @Override
            public void onHead(FromWorker.Head head) {}

            @Override
            public Future<Void> onBodyPart(byte[] data, boolean waits) {
                bodies.merge(id, data[0] + " ", String::concat);
                return Future.succeededFuture();
            }

            @Override
            public void onEnd(FromWorker.End end) {
                heard.add(id + " ended");
            }

            @Override
            public void onFailure(Job.Failure failure) {
                heard.add(id + " " + failure);
            }
        });
        model.submit(job);
        return job;
    }

    private Launcher.Link launch(
            String python, Map<String, String> env, ToWorker first, Consumer<FromWorker> out, Consumer<String> exit) {
        Process process = new Process(first, out, exit);
        if (first instanceof ToWorker.Prepare) {
            preparation = process;
        } else {
            workers.add(process);
        }
        return process;
    }

    final class Process implements Launcher.Link {
        final List<String> sent = new ArrayList<>();
        final Map<Long, Integer> held = new TreeMap<>(); // How many BodyParts each request has had.
        final ToWorker first;
        final Consumer<FromWorker> onFrame;
        boolean isGone;
        private final Consumer<String> onExit;

        Process(ToWorker first, Consumer<FromWorker> onFrame, Consumer<String> onExit) {
            this.first = first;
            this.onFrame = onFrame;
            this.onExit = onExit;
        }

        void ready(int capacity) {
            onFrame.accept(new FromWorker.Ready(capacity, 128, 1, false, false, false, 1, null, 0, 0));
        }

        void readyToGenerate(int capacity) {
            onFrame.accept(new FromWorker.Ready(capacity, 128, 1, false, true, true, 1, null, 0, 0));
        }

        void bodyPart(long id, int number) {
            byte[] bytes = {(byte) number};
            onFrame.accept(new FromWorker.BodyPart(id, bytes, bytes, 1, new byte[0]));
        }

        void end(long id) {
            held.remove(id);
            onFrame.accept(new FromWorker.End(id, 0, 0, FromWorker.End.NOTHING.phases(), null));
        }

        void exit() {
            if (!isGone) {
                isGone = true;
                onExit.accept("exited");
            }
        }

        @Override
        public void send(ToWorker frame) {
            if (frame instanceof ToWorker.Batch batch) {
                sent.add("Batch" + batch.submits().stream().map(job -> " " + job.requestId()).collect(joining()));
            } else if (frame instanceof ToWorker.Submit submit) {
                sent.add("Submit " + submit.requestId());
                held.put(submit.requestId(), submit.progress().length);
            } else if (frame instanceof ToWorker.ChangeAdapter change) {
                sent.add(change.action() + " " + change.name() + " " + change.src());
            } else if (frame instanceof ToWorker.LimitCache limit) {
                sent.add("LimitCache " + (limit.numBytes() >> 20));
            } else {
                sent.add("Cancel " + ((ToWorker.Cancel) frame).requestId());
            }
        }

        @Override
        public void pauseUntil(Future<?> resumption) {}

        @Override
        public Future<Void> kill() {
            after(0, this::exit);
            return Future.succeededFuture();
        }
    }
}
