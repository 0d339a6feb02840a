package headrace.wlm;

import headrace.wlm.frames.FromWorker.Head;
import headrace.wlm.frames.ToWorker.Submit;
import io.vertx.core.Future;
import java.io.ByteArrayOutputStream;

/** One request to a model, with the listener that its answer goes to, and what another worker needs to take it up. */
public final class Job {
    /** Hears exactly one of {@code onEnd} and {@code onFailure}, unless the job is cancelled. */
    public interface Listener {
        /** May come again, from a worker that takes the job up. */
        void onHead(Head head);

        /** Completes when the client is ready for more. Unless it {@code waits}, the worker goes on regardless. */
        Future<Void> onChunk(byte[] data, boolean waits);

        void onEnd();

        void onFailure(Failure failure);
    }

    /** Why a job got no answer, or only part of one. */
    public enum Failure {
        QUEUE_FULL,
        WORKER_LOST,
        TIMED_OUT,
        MODEL_UNAVAILABLE
    }

    private static final int MAX_PROGRESS_BYTES = 8 << 20;
    private static final int CRASHES_OF_A_SUSPECT = 2;
    private static final int CHUNKS_THAT_EXCUSE = 32; // A job that is the cause strikes again where it left off.

    private final Submit submit;
    private final long priority;
    private final Listener listener;
    private final ByteArrayOutputStream progress = new ByteArrayOutputStream(0);
    private boolean isRepeatable = true;
    private int numCrashes;
    private int numChunksSinceCrash;

    /** A lower priority goes first. */
    public Job(Submit submit, long priority, Listener listener) {
        this.submit = submit;
        this.priority = priority;
        this.listener = listener;
    }

    public Submit submit() {
        return progress.size() == 0 ? submit : submit.withProgress(progress.toByteArray());
    }

    long id() {
        return submit.requestId();
    }

    long priority() {
        return priority;
    }

    Listener listener() {
        return listener;
    }

    int numCrashes() {
        return numCrashes;
    }

    /** If so it runs alone, so that it can harm no other, and a further crash shows whether it is the cause. */
    boolean isSuspect() {
        return numCrashes >= CRASHES_OF_A_SUSPECT;
    }

    boolean isCulprit() {
        return isSuspect() && numChunksSinceCrash < CHUNKS_THAT_EXCUSE;
    }

    void record(byte[] more) {
        numChunksSinceCrash++;
        isRepeatable &= progress.size() + more.length <= MAX_PROGRESS_BYTES;
        if (isRepeatable) {
            progress.writeBytes(more);
        }
    }

    void neverRepeat() {
        isRepeatable = false;
    }

    /** Counts the crash. True if another worker may take the job up. */
    boolean survivesCrash() {
        boolean survives = isRepeatable && !isCulprit();
        numCrashes++;
        numChunksSinceCrash = 0;
        return survives;
    }
}
