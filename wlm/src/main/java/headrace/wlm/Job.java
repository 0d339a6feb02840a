package headrace.wlm;

import headrace.wlm.frames.FromWorker.Head;
import headrace.wlm.frames.ToWorker.Submit;

/** One request to a model, with the listener that its answer goes to. */
public record Job(Submit submit, Listener listener) {
    /** Hears exactly one of {@code onEnd} and {@code onFailure}, unless the job is cancelled. */
    public interface Listener {
        void onHead(Head head);

        void onChunk(byte[] data);

        void onEnd();

        void onFailure(Failure failure);
    }

    /** Why a job got no answer, or only part of one. */
    public enum Failure {
        QUEUE_FULL,
        WORKER_LOST,
        MODEL_UNAVAILABLE
    }

    long id() {
        return submit.requestId();
    }
}
