package headrace.serving.inference;

import headrace.serving.http.ApiError;
import headrace.serving.http.ClientLimits;
import headrace.serving.telemetry.RequestStats;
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

/** Writes one job's response to its client, or cancels the job when the client disconnects. */
final class ResponseRelay implements Job.Listener {
    private static final int ABORTED_STREAM_STATUS = 503;
    private static final Logger LOG = LoggerFactory.getLogger(ResponseRelay.class);

    private final RoutingContext context;
    private final HttpServerResponse response;
    private final ClientLimits.Client client;
    private final Model model;
    private final Job job;
    private final RequestStats stats;
    private final ResponseStore responses;
    private Head head;
    private byte[] wholeBody = new byte[0];
    private KeepAlive keepAlive;
    private Integer lateStatus;
    private boolean isOver;
    private boolean hasClientLeft;

    ResponseRelay(RoutingContext context, Model model, Submit submit, long priority, Optional<Integer> cacheKey,
            ResponseStore responses) {
        this.context = context;
        this.response = context.response();
        this.client = ClientLimits.clientOf(context);
        this.model = model;
        this.job = new Job(submit, priority, cacheKey, this);
        this.stats = context.get(RequestStats.KEY);
        this.responses = responses;
    }

    void start() {
        context.addEndHandler(ignored -> cancel());
        stats.onQueued(model.name(), job.submit().route());
        model.submit(job);
    }

    @Override
    public void onWorker(Worker worker) {
        stats.onWorker(worker.id());
    }

    @Override
    public void onTokens(int count) {
        stats.onTokens(count);
    }

    @Override
    public void onHistory(byte[] history) {
        Submit submit = job.submit();
        responses.keep(submit.keyName(), "resp_" + submit.answerId(), history);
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
        } else if (!given.isStream() && given.abort().length > 0) { // A keep-alive has already sent the status.
            lateStatus = given.status();
            if (finish()) {
                response.end(Buffer.buffer(given.abort()));
            }
        } else if (!given.isStream() && !isOver) { // The replacement worker refused to resume the stream.
            LOG.warn("{}: a stream cannot resume: the model or its adapter has changed", model.name());
            model.cancel(job);
            onFailure(Job.Failure.WORKER_LOST);
        }
    }

    @Override
    public Future<Void> onBodyPart(byte[] data, boolean waits) {
        if (!isStream()) {
            wholeBody = data;
        } else if (!isOver && client.numUnsentBytes() > ClientLimits.MAX_UNSENT_BYTES && !waits) {
            cancel();
            client.drop();
        } else if (!isOver) {
            Future<Void> sent = client.send(data.length, withHeaders().write(Buffer.buffer(data)));
            Optional.ofNullable(keepAlive).ifPresent(timer -> timer.onSent(data));
            if (waits && client.numUnsentBytes() > ClientLimits.MAX_UNSENT_BYTES) {
                return sent;
            }
        }
        return Future.succeededFuture();
    }

    @Override
    public boolean mayKeep(int numBytes) {
        return !isOver && client.reserve(2 * numBytes); // The job's replay log grows by doubling.
    }

    @Override
    public void onEnd(End end) {
        if (finish()) {
            client.send(wholeBody.length, withHeaders().end(Buffer.buffer(wholeBody)));
        }
        stats.close(status(lateStatus == null ? end.lateStatus() : lateStatus), end, null);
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
        stats.close(status(isOpen ? ABORTED_STREAM_STATUS : null), End.NOTHING, failure);
    }

    /** A stream that fails is reported with the failure's status, although its headers carried another status. */
    private int status(Integer late) {
        return hasClientLeft ? RequestStats.CLIENT_LEFT : Objects.requireNonNullElse(late, response.getStatusCode());
    }

    private boolean isStream() {
        return head != null && head.isStream();
    }

    private HttpServerResponse withHeaders() {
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
            case NO_MEMORY -> "There has been too little memory to load " + model.name() + ". Try again later.";
            case MODEL_UNAVAILABLE -> model.name() + " has failed, or is being shut down. The server's log says which.";
        };
        ApiError error = failure == Job.Failure.QUEUE_FULL ? ApiError.OVERLOADED : ApiError.UNAVAILABLE;
        error.send(context, job.submit().body(), message);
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

    /** Marks the response as over. True only on the first call. */
    private boolean finish() {
        boolean wasOver = isOver;
        isOver = true;
        stopKeepAlive();
        return !wasOver;
    }
}
