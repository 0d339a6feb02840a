package headrace.serving;

import headrace.wlm.Job;
import headrace.wlm.Model;
import headrace.wlm.frames.FromWorker.Head;
import headrace.wlm.frames.ToWorker.Submit;
import io.vertx.core.Future;
import io.vertx.core.buffer.Buffer;
import io.vertx.core.http.HttpServerResponse;
import io.vertx.ext.web.RoutingContext;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Writes one job's answer to its client, or cancels the job when the client has gone. */
final class Relay implements Job.Listener {
    private static final Logger LOG = LoggerFactory.getLogger(Relay.class);
    private static final int CLIENT_LEFT = 499;

    private final RoutingContext context;
    private final HttpServerResponse response;
    private final Clients.Client client;
    private final Model model;
    private final Job job;
    private final Metrics metrics;
    private Head head;
    private byte[] wholeBody = new byte[0];
    private boolean isOver;

    Relay(RoutingContext context, Model model, Submit submit, Metrics metrics) {
        this.context = context;
        this.response = context.response();
        this.client = Clients.of(context);
        this.model = model;
        // Elsewhere a key of that name may be a handler's own.
        long priority = submit.route().startsWith("/v1/") ? BodyKeys.of(submit.body()).priority() : 0;
        this.job = new Job(submit, priority, this);
        this.metrics = metrics;
    }

    void start() {
        context.addEndHandler(ignored -> cancel());
        model.submit(job);
    }

    @Override
    public void onHead(Head given) {
        if (!response.headWritten()) {
            head = given;
        } else if (!isOver) { // The worker that was to take the stream up has refused it.
            LOG.warn("{}: a stream cannot carry on: the model or its adapter has changed", model.name());
            model.cancel(job);
            onFailure(Job.Failure.WORKER_LOST);
        }
    }

    @Override
    public Future<Void> onChunk(byte[] data, boolean waits) {
        if (!isStream()) {
            wholeBody = data;
        } else if (!isOver && client.numUnsentBytes() > Clients.MAX_UNSENT_BYTES && !waits) {
            cancel();
            client.drop();
        } else if (!isOver) {
            Future<Void> sent = client.send(data.length, opened().write(Buffer.buffer(data)));
            if (waits && client.numUnsentBytes() > Clients.MAX_UNSENT_BYTES) {
                return sent;
            }
        }
        return Future.succeededFuture();
    }

    @Override
    public boolean mayKeep(int numBytes) {
        return !isOver && client.keep(2 * numBytes); // Its buffer grows by doubling.
    }

    @Override
    public void onEnd() {
        if (finish()) {
            client.send(wholeBody.length, opened().end(Buffer.buffer(wholeBody)));
            metrics.countRequest(model, response.getStatusCode());
        }
    }

    @Override
    public void onFailure(Job.Failure failure) {
        if (finish()) {
            if (isStream()) {
                opened().end(Buffer.buffer(head.abort()));
            } else {
                refuse(failure);
            }
            metrics.countRequest(model, response.getStatusCode());
        }
    }

    private boolean isStream() {
        return head != null && head.abort() != null;
    }

    private HttpServerResponse opened() {
        if (response.headWritten()) {
            return response;
        }
        head.headers().forEach(response::putHeader);
        response.setStatusCode(head.status()).setChunked(isStream());
        return head.reason().isEmpty() ? response : response.setStatusMessage(head.reason());
    }

    private void refuse(Job.Failure failure) {
        String message = switch (failure) {
            case QUEUE_FULL -> "The queue of " + model.name() + " is full. Try again shortly.";
            case WORKER_LOST -> "The worker stopped before the answer was complete.";
            case TIMED_OUT -> "The worker did not answer within option.predict_timeout.";
            case MODEL_UNAVAILABLE -> model.name() + " has failed, or is being shut down. The server's log says which.";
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
