package headrace.wlm;

import headrace.wlm.frames.FromWorker.End;
import headrace.wlm.frames.FromWorker.Head;
import headrace.wlm.frames.ToWorker.Submit;
import io.vertx.core.Future;
import java.io.ByteArrayOutputStream;
import java.util.ArrayList;
import java.util.List;
import java.util.Optional;

/** One request to a model, with the listener that its answer goes to, and what another worker needs to take it up. */
public final class Job {
    /** Hears exactly one of {@code onEnd} and {@code onFailure}, even if the job is cancelled. */
    public interface Listener {
        /** A worker has been given the job. Any but the first takes it up from one that was lost. */
        default void onWorker(Worker worker) {}

        /** They have been generated, and may not show in the body yet. */
        default void onTokens(int count) {}

        /** May come again, from a worker that takes the job up. */
        void onHead(Head head);

        /** Completes when the client is ready for more. Unless it {@code waits}, the worker goes on regardless. */
        Future<Void> onBodyPart(byte[] data, boolean waits);

        /** Whether there is memory for that much more of the job's progress. */
        default boolean mayKeep(int numBytes) {
            return true;
        }

        void onEnd(End end);

        void onFailure(Failure failure);
    }

    /** Why a job got no answer, or only part of one. */
    public enum Failure {
        QUEUE_FULL,
        WORKER_LOST,
        TIMED_OUT,
        MODEL_UNAVAILABLE
    }

    private static final int CRASHES_OF_A_SUSPECT = 2;
    private static final int CHUNKS_THAT_CLEAR = 32; // A job that is the cause strikes again where it left off.

    private final Submit submit;
    private final long priority;
    private final Optional<Integer> cacheKey;
    private final Listener listener;
    private final List<Long> crashTimes = new ArrayList<>();
    private ByteArrayOutputStream progress = new ByteArrayOutputStream(0); // Null if it is not to be repeated.
    private int numChunksOnTrial;
    private boolean isCleared;

    /** A lower priority goes first. Jobs with the same {@code cacheKey} are likely to share a prefix. */
    public Job(Submit submit, long priority, Optional<Integer> cacheKey, Listener listener) {
        this.submit = submit;
        this.priority = priority;
        this.cacheKey = cacheKey;
        this.listener = listener;
    }

    public Submit submit() {
        return progress == null || progress.size() == 0 ? submit : submit.withProgress(progress.toByteArray());
    }

    long id() {
        return submit.requestId();
    }

    String keyName() {
        return submit.keyName();
    }

    long priority() {
        return priority;
    }

    Optional<Integer> cacheKey() {
        return cacheKey;
    }

    Listener listener() {
        return listener;
    }

    int numCrashes() {
        return crashTimes.size();
    }

    List<Long> crashTimes() {
        return crashTimes;
    }

    /** If so it is on trial: no job joins it until it has got far enough to be cleared. */
    boolean isSuspect() {
        return numCrashes() >= CRASHES_OF_A_SUSPECT;
    }

    boolean isCleared() {
        return isCleared;
    }

    /** True if that has cleared it. */
    boolean record(byte[] more) {
        if (progress != null && listener.mayKeep(more.length)) {
            progress.writeBytes(more);
        } else {
            neverRepeat();
        }
        boolean clears = isSuspect() && ++numChunksOnTrial == CHUNKS_THAT_CLEAR;
        if (clears) {
            isCleared = true;
            crashTimes.clear();
        }
        return clears;
    }

    void neverRepeat() {
        progress = null;
    }

    /** Counts the crash. True if another worker may take the job up. */
    boolean survivesCrash(long now) {
        crashTimes.add(now);
        numChunksOnTrial = 0;
        isCleared = false;
        return progress != null;
    }
}
