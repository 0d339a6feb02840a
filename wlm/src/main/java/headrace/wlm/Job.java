package headrace.wlm;

import headrace.wlm.frames.FromWorker.Head;
import headrace.wlm.frames.ToWorker.Submit;
import io.vertx.core.Future;

/** One request to a model, with the listener that its answer goes to. A lower priority goes first. */
public record Job(Submit submit, long priority, Listener listener) {
    /** Hears exactly one of {@code onEnd} and {@code onFailure}, unless the job is cancelled. */
    public interface Listener {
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

    long id() {
        return submit.requestId();
    }
}
