package headrace.wlm;

import headrace.wlm.frames.FromWorker.End;
import headrace.wlm.frames.FromWorker.Head;
import headrace.wlm.frames.ToWorker.Submit;
import io.vertx.core.Future;
import java.io.ByteArrayOutputStream;
import java.util.ArrayList;
import java.util.List;
import java.util.Optional;

/** One request to a model, with the listener that its answer goes to, and the replay log that resumes it. */
public final class Job {
    /** Receives exactly one of {@code onEnd} and {@code onFailure}, even if the job is cancelled. */
    public interface Listener {
        /** A worker has been given the job. This is called again if another worker resumes the job after a crash. */
        default void onWorker(Worker worker) {}

        /** The worker has generated {@code count} more tokens, which may not show in the body yet. */
        default void onTokens(int count) {}

        /** Comes before the last of the body, so that it is kept by the time that the client can ask for it. */
        default void onHistory(byte[] history) {}

        /** May come again, from a worker that resumes the job. */
        void onHead(Head head);

        /** Completes when the client is ready for more. The worker pauses for that only if {@code waits}. */
        Future<Void> onBodyPart(byte[] data, boolean waits);

        /** Whether there is memory for {@code numBytes} more of the job's replay log. */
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
        MODEL_UNAVAILABLE,
        NO_MEMORY
    }

    private static final int CRASHES_UNTIL_SUSPECT = 2;
    private static final int PARTS_UNTIL_CLEARED = 32; // A job that caused a crash does so again at the same token.

    private final Submit submit;
    private final long priority;
    private final Optional<Integer> cacheKey;
    private final Listener listener;
    private final List<Long> crashTimes = new ArrayList<>();
    private ByteArrayOutputStream progress = new ByteArrayOutputStream(0); // The replay log. Null: never replay.
    private int numPartsSinceCrash;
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

    /** A suspect may have caused its crashes, so no job joins it on a worker until it has run long enough. */
    boolean isSuspect() {
        return numCrashes() >= CRASHES_UNTIL_SUSPECT;
    }

    boolean isCleared() {
        return isCleared;
    }

    /** Appends to the replay log. Returns true if this BodyPart clears the job of suspicion. */
    boolean record(byte[] more) {
        if (progress != null && listener.mayKeep(more.length)) {
            progress.writeBytes(more);
        } else {
            neverReplay();
        }
        boolean clears = isSuspect() && ++numPartsSinceCrash == PARTS_UNTIL_CLEARED;
        if (clears) {
            isCleared = true;
            crashTimes.clear();
        }
        return clears;
    }

    void neverReplay() {
        progress = null;
    }

    /** Counts the crash. True if another worker may resume the job. */
    boolean survivesCrash(long now) {
        crashTimes.add(now);
        numPartsSinceCrash = 0;
        isCleared = false;
        return progress != null;
    }
}
