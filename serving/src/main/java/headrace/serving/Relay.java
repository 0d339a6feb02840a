package headrace.serving;

import headrace.wlm.Job;
import headrace.wlm.Model;
import headrace.wlm.frames.FromWorker.Head;
import headrace.wlm.frames.ToWorker.Submit;
import io.vertx.core.Future;
import io.vertx.core.buffer.Buffer;
import io.vertx.core.http.HttpServerResponse;
import io.vertx.ext.web.RoutingContext;
import java.util.concurrent.TimeUnit;

/** Writes one job's answer to its client, or cancels the job when the client has gone. */
final class Relay implements Job.Listener {
    /** A slow reader's slack. Past it, a worker that serves others drops that reader, and any other waits a while. */
    private static final int MAX_UNSENT_BYTES = 8 << 20;

    private static final int MAX_WAIT_SECONDS = 60;
    private static final int CLIENT_LEFT = 499;

    private final RoutingContext context;
    private final HttpServerResponse response;
    private final Model model;
    private final Job job;
    private final Metrics metrics;
    private Head head;
    private byte[] wholeBody = new byte[0];
    private long numUnsentBytes;
    private boolean isOver;

    Relay(RoutingContext context, Model model, Submit submit, Metrics metrics) {
        this.context = context;
        this.response = context.response();
        this.model = model;
        // Elsewhere a key of that name may be a handler's own.
        long priority = submit.route().startsWith("/v1/") ? BodyKeys.of(submit.body()).priority() : 0;
        this.job = new Job(submit, priority, this);
        this.metrics = metrics;
    }

    void start() {
        response.closeHandler(ignored -> cancel());
        response.exceptionHandler(ignored -> cancel());
        model.submit(job);
    }

    @Override
    public void onHead(Head given) {
        head = given;
        if (!isOver && isStream()) {
            applyHead().setChunked(true);
        }
    }

    @Override
    public Future<Void> onChunk(byte[] data, boolean waits) {
        if (!isStream()) {
            wholeBody = data;
        } else if (numUnsentBytes > MAX_UNSENT_BYTES && !waits) {
            drop();
        } else if (!isOver) {
            numUnsentBytes += data.length;
            Future<Void> sent = response.write(Buffer.buffer(data));
            sent.onComplete(ignored -> numUnsentBytes -= data.length);
            if (waits && numUnsentBytes > MAX_UNSENT_BYTES) {
                return sent.timeout(MAX_WAIT_SECONDS, TimeUnit.SECONDS).onFailure(ignored -> drop());
            }
        }
        return Future.succeededFuture();
    }

    @Override
    public void onEnd() {
        if (finish()) {
            (isStream() ? response : applyHead()).end(Buffer.buffer(wholeBody));
            metrics.countRequest(model, response.getStatusCode());
        }
    }

    @Override
    public void onFailure(Job.Failure failure) {
        if (finish()) {
            if (isStream()) {
                response.end(Buffer.buffer(head.abort()));
            } else {
                refuse(failure);
            }
            metrics.countRequest(model, response.getStatusCode());
        }
    }

    private boolean isStream() {
        return head != null && head.abort() != null;
    }

    private HttpServerResponse applyHead() {
        head.headers().forEach(response::putHeader);
        response.setStatusCode(head.status());
        return head.reason().isEmpty() ? response : response.setStatusMessage(head.reason());
    }

    private void refuse(Job.Failure failure) {
        String message = switch (failure) {
            case QUEUE_FULL -> "The queue of " + model.name() + " is full. Try again shortly.";
            case WORKER_LOST -> "The worker stopped before the answer was complete.";
            case TIMED_OUT -> "The worker did not answer within option.predict_timeout.";
            case MODEL_UNAVAILABLE -> model.name() + " is not available. The server's log says why.";
        };
        Refusal refusal = failure == Job.Failure.QUEUE_FULL ? Refusal.OVERLOADED : Refusal.UNAVAILABLE;
        refusal.send(context, job.submit().body(), message);
    }

    private void drop() {
        if (!isOver) {
            cancel();
            response.reset();
        }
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
