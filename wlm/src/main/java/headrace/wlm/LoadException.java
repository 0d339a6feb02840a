package headrace.wlm;

import headrace.wlm.frames.FromWorker.Cause;
import headrace.wlm.frames.FromWorker.LoadFailed;

/** A model, or the server, could not start. The message is complete: it needs no stack trace. */
public final class LoadException extends RuntimeException {
    private final Cause kind;

    public LoadException(String message) {
        this(new LoadFailed(message, Cause.OTHER));
    }

    LoadException(LoadFailed failure) {
        super(failure.message());
        this.kind = failure.cause();
    }

    public Cause kind() {
        return kind;
    }
}
