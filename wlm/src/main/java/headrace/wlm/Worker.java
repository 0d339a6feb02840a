package headrace.wlm;

import headrace.wlm.frames.FromWorker;
import headrace.wlm.frames.FromWorker.Chunk;
import headrace.wlm.frames.FromWorker.End;
import headrace.wlm.frames.FromWorker.Head;
import headrace.wlm.frames.FromWorker.Heartbeat;
import headrace.wlm.frames.FromWorker.LoadFailed;
import headrace.wlm.frames.FromWorker.Ready;
import headrace.wlm.frames.ToWorker.Cancel;
import headrace.wlm.frames.ToWorker.Load;
import io.vertx.core.Future;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;

/** Tracks the jobs that one worker holds. A job counts until its End, even after it is cancelled. */
final class Worker {
    interface Owner {
        void onReady(Ready ready);

        void onJobEnd(End end);

        void onExit(Worker worker, String reason);
    }

    private final Owner owner;
    private final Launcher.Link link;
    private final Map<Long, Job> jobs = new HashMap<>();
    private int capacity;
    private Optional<String> loadFailure = Optional.empty();
    private Heartbeat load = new Heartbeat(0, 0, 0, 0, 0, 0);

    Worker(Launcher launcher, Load firstFrame, Owner owner) {
        this.owner = owner;
        this.link = launcher.launch(firstFrame, this::onFrame, this::onExit);
    }

    boolean hasLoaded() {
        return capacity > 0;
    }

    boolean hasRoom() {
        return jobs.size() < capacity;
    }

    int numJobs() {
        return jobs.size();
    }

    Heartbeat load() {
        return load;
    }

    void submit(Job job) {
        jobs.put(job.id(), job);
        link.send(job.submit());
    }

    void cancel(Job job) {
        if (jobs.containsKey(job.id())) {
            link.send(new Cancel(job.id()));
        }
    }

    Future<Void> kill() {
        return link.kill();
    }

    private void onFrame(FromWorker frame) {
        if (frame instanceof Chunk chunk) {
            jobs.get(chunk.requestId()).listener().onChunk(chunk.data());
        } else if (frame instanceof Head head) {
            jobs.get(head.requestId()).listener().onHead(head);
        } else if (frame instanceof End end) {
            jobs.remove(end.requestId()).listener().onEnd();
            owner.onJobEnd(end);
        } else if (frame instanceof Heartbeat heartbeat) {
            load = heartbeat;
        } else if (frame instanceof Ready ready) {
            capacity = ready.capacity();
            owner.onReady(ready);
        } else if (frame instanceof LoadFailed failed) {
            loadFailure = Optional.of(failed.message());
        } else {
            throw new IllegalStateException("Unexpected " + frame);
        }
    }

    private void onExit(String reason) {
        List<Job> lost = List.copyOf(jobs.values());
        jobs.clear();
        owner.onExit(this, loadFailure.orElse("The worker " + reason));
        lost.forEach(job -> job.listener().onFailure(Job.Failure.WORKER_LOST));
    }
}
