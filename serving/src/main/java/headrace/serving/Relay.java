package headrace.serving;

import headrace.serving.reports.Receipt;
import headrace.wlm.Job;
import headrace.wlm.Model;
import headrace.wlm.Worker;
import headrace.wlm.frames.FromWorker.End;
import headrace.wlm.frames.FromWorker.Head;
import headrace.wlm.frames.ToWorker.Submit;
import io.vertx.core.Future;
import io.vertx.core.buffer.Buffer;
import io.vertx.core.http.HttpServerResponse;
import io.vertx.ext.web.RoutingContext;
import java.util.Objects;
import java.util.Optional;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Writes one job's answer to its client, or cancels the job when the client has gone. */
final class Relay implements Job.Listener {
    /** The key under which a request's context has its Receipt. */
    static final String RECEIPT = "receipt";

    private static final int CUT_SHORT = 503;
    private static final Logger LOG = LoggerFactory.getLogger(Relay.class);

    private final RoutingContext context;
    private final HttpServerResponse response;
    private final Clients.Client client;
    private final Model model;
    private final Job job;
    private final Receipt receipt;
    private Head head;
    private byte[] wholeBody = new byte[0];
    private KeepAlive keepAlive;
    private Integer lateStatus;
    private boolean isOver;
    private boolean hasClientLeft;

    Relay(RoutingContext context, Model model, Submit submit, long priority, Optional<Integer> cacheKey) {
        this.context = context;
        this.response = context.response();
        this.client = Clients.of(context);
        this.model = model;
        this.job = new Job(submit, priority, cacheKey, this);
        this.receipt = context.get(RECEIPT);
    }

    void start() {
        context.addEndHandler(ignored -> cancel());
        receipt.onQueued(model.name(), job.submit().route());
        model.submit(job);
    }

    @Override
    public void onWorker(Worker worker) {
        receipt.onWorker(worker.id());
    }

    @Override
    public void onTokens(int count) {
        receipt.onTokens(count);
    }

    @Override
    public void onHead(Head given) {
        if (!response.headWritten()) {
            head = given;
            wholeBody = new byte[0];
            stopKeepAlive();
            if (!isOver && given.keepAlive().length > 0) {
                keepAlive = new KeepAlive(context.vertx(), given.keepAlive(), this::sendKeepAlive);
            }
        } else if (!given.isStream() && given.abort().length > 0) { // A keep-alive has taken the place of its status.
            lateStatus = given.status();
            if (finish()) {
                response.end(Buffer.buffer(given.abort()));
            }
        } else if (!given.isStream() && !isOver) { // The worker that was to take the stream up has refused it.
            LOG.warn("{}: a stream cannot carry on: the model or its adapter has changed", model.name());
            model.cancel(job);
            onFailure(Job.Failure.WORKER_LOST);
        }
    }

    @Override
    public Future<Void> onBodyPart(byte[] data, boolean waits) {
        if (!isStream()) {
            wholeBody = data;
        } else if (!isOver && client.numUnsentBytes() > Clients.MAX_UNSENT_BYTES && !waits) {
            cancel();
            client.drop();
        } else if (!isOver) {
            Future<Void> sent = client.send(data.length, opened().write(Buffer.buffer(data)));
            Optional.ofNullable(keepAlive).ifPresent(timer -> timer.onSent(data));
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
    public void onEnd(End end) {
        if (finish()) {
            client.send(wholeBody.length, opened().end(Buffer.buffer(wholeBody)));
        }
        receipt.close(status(lateStatus == null ? end.lateStatus() : lateStatus), end, null);
    }

    @Override
    public void onFailure(Job.Failure failure) {
        boolean isOpen = response.headWritten();
        if (finish()) {
            if (isOpen) {
                response.end(Buffer.buffer(head.abort()));
            } else {
                refuse(failure);
            }
        }
        receipt.close(status(isOpen ? CUT_SHORT : null), End.NOTHING, failure);
    }

    /** A stream that fails is reported with its failure's status, though its client was told another. */
    private int status(Integer late) {
        return hasClientLeft ? Receipt.CLIENT_LEFT : Objects.requireNonNullElse(late, response.getStatusCode());
    }

    private boolean isStream() {
        return head != null && head.isStream();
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
            hasClientLeft = true;
            model.cancel(job);
        }
    }

    private void sendKeepAlive(byte[] event) {
        if (client.numUnsentBytes() == 0) {
            onBodyPart(event, false);
        }
    }

    private void stopKeepAlive() {
        Optional.ofNullable(keepAlive).ifPresent(KeepAlive::stop);
        keepAlive = null;
    }

    /** True for the first caller alone. */
    private boolean finish() {
        boolean wasOver = isOver;
        isOver = true;
        stopKeepAlive();
        return !wasOver;
    }
}
