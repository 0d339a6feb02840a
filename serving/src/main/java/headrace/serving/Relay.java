package headrace.serving;

import headrace.wlm.Job;
import headrace.wlm.Model;
import headrace.wlm.frames.FromWorker.Head;
import headrace.wlm.frames.ToWorker.Submit;
import io.vertx.core.buffer.Buffer;
import io.vertx.core.http.HttpServerResponse;
import io.vertx.ext.web.RoutingContext;

/** Writes one job's answer to its client, or cancels the job when the client has gone. */
final class Relay implements Job.Listener {
    /** A worker's socket is shared, so it cannot wait for one slow reader. That reader gets this much slack. */
    static final int MAX_UNSENT_BYTES = 8 << 20;

    private static final int CLIENT_LEFT = 499;

    private final RoutingContext context;
    private final HttpServerResponse response;
    private final Model model;
    private final Job job;
    private final Metrics metrics;
    private byte[] abort;
    private long numUnsentBytes;
    private boolean isOver;

    Relay(RoutingContext context, Model model, Submit submit, Metrics metrics) {
        this.context = context;
        this.response = context.response();
        this.model = model;
        this.job = new Job(submit, this);
        this.metrics = metrics;
    }

    void start() {
        response.closeHandler(ignored -> cancel());
        response.exceptionHandler(ignored -> cancel());
        model.submit(job);
    }

    @Override
    public void onHead(Head head) {
        if (!isOver) {
            abort = head.abort();
            response.setStatusCode(head.status()).setChunked(!head.headers().containsKey("content-length"));
            response.headers().addAll(head.headers());
        }
    }

    @Override
    public void onChunk(byte[] data) {
        if (isOver) {
            return;
        }
        if (numUnsentBytes > MAX_UNSENT_BYTES) {
            cancel();
            response.reset();
            return;
        }
        numUnsentBytes += data.length;
        response.write(Buffer.buffer(data)).onComplete(ignored -> numUnsentBytes -= data.length);
    }

    @Override
    public void onEnd() {
        if (finish()) {
            response.end();
            metrics.countRequest(model, response.getStatusCode());
        }
    }

    @Override
    public void onFailure(Job.Failure failure) {
        if (!finish()) {
            return;
        }
        if (abort == null) {
            refuse(failure);
        } else if (response.isChunked()) {
            response.end(Buffer.buffer(abort));
        } else {
            response.reset(); // The promised length cannot be kept.
        }
        metrics.countRequest(model, response.getStatusCode());
    }

    private void refuse(Job.Failure failure) {
        String message = switch (failure) {
            case QUEUE_FULL -> "The queue of " + model.name() + " is full. Try again shortly.";
            case WORKER_LOST -> "The worker stopped before the answer was complete.";
            case MODEL_UNAVAILABLE -> model.name() + " is not available. The server's log says why.";
        };
        Refusal refusal = failure == Job.Failure.QUEUE_FULL ? Refusal.OVERLOADED : Refusal.UNAVAILABLE;
        refusal.send(context, job.submit().body(), message);
    }

    private void cancel() {
        if (finish()) {
            model.cancel(job);
            metrics.countRequest(model, CLIENT_LEFT);
        }
    }

    /** True for the first caller alone. */
    private boolean finish() {
        boolean wasOver = isOver;
        isOver = true;
        return !wasOver;
    }
}
