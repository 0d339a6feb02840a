package headrace.serving.telemetry;

import headrace.wlm.Job;
import headrace.wlm.frames.FromWorker.End;
import headrace.wlm.frames.FromWorker.Phases;
import io.vertx.core.http.HttpServerRequest;
import java.time.Instant;
import java.util.LinkedHashMap;
import java.util.Map;

/** Collects one request's status, timings and token counts, which are reported once when the request ends. */
public final class RequestStats {
    /** The key of a request's stats in its RoutingContext. */
    public static final String KEY = "stats";

    /** The status of a request whose client disconnected before the response ended. */
    public static final int CLIENT_LEFT = 499;

    private static final int MAX_PATH_CHARACTERS = 256;

    final String id;
    final HttpServerRequest request;
    final Instant received = Instant.now();
    String route;
    String model; // Null until the request is queued for a model.
    String keyName;
    Integer workerId;
    int numResumptions;
    int numGeneratedTokens;
    int status;
    Job.Failure failure;
    End end = End.NOTHING;
    double totalSeconds;
    private final Telemetry telemetry;
    private final long startNanos = System.nanoTime();
    private double bodyReadSeconds;
    private double lastTokenSeconds;

    RequestStats(Telemetry telemetry, HttpServerRequest request, String id) {
        this.telemetry = telemetry;
        this.request = request;
        this.id = id;
    }

    public boolean hasModel() {
        return model != null;
    }

    public void onKey(String name) {
        keyName = name;
    }

    public void onQueued(String modelName, String routeName) {
        model = modelName;
        route = routeName;
        bodyReadSeconds = elapsedSeconds();
    }

    public void onWorker(int id) {
        numResumptions += workerId == null ? 0 : 1;
        workerId = id;
    }

    public void onTokens(int count) {
        double now = elapsedSeconds();
        telemetry.metrics().onTokens(model, count, numGeneratedTokens == 0, now - lastTokenSeconds);
        numGeneratedTokens += count;
        lastTokenSeconds = now;
    }

    /** Only the first call counts. {@code cause} may be null. */
    public void close(int finalStatus, End last, Job.Failure cause) {
        if (status == 0) {
            status = finalStatus;
            end = last;
            failure = cause;
            totalSeconds = elapsedSeconds();
            telemetry.report(this);
        }
    }

    boolean hasSucceeded() {
        return status < 400 && failure == null;
    }

    /** The client controls the path, so it is truncated to one short printable line. */
    String path() {
        String path = String.valueOf(request.path());
        return path.substring(0, Math.min(path.length(), MAX_PATH_CHARACTERS)).replaceAll("\\P{Print}", "?");
    }

    double preprocessSeconds() {
        return bodyReadSeconds + end.phases().preprocessSeconds();
    }

    double inferenceSeconds() {
        return end.phases().promptSeconds() + end.phases().decodeSeconds() + end.phases().postprocessSeconds();
    }

    /** The time that no other phase accounts for, including any time spent on a worker that crashed. */
    double queueSeconds() {
        return Math.max(0, totalSeconds - preprocessSeconds() - inferenceSeconds());
    }

    /** The phases are in chronological order. "prompt" is the prefill. */
    Map<String, Double> secondsByPhase() {
        Phases phases = end.phases();
        Map<String, Double> seconds = new LinkedHashMap<>();
        seconds.put("preprocess", preprocessSeconds());
        seconds.put("queue", queueSeconds());
        seconds.put("prompt", phases.promptSeconds());
        seconds.put("decode", phases.decodeSeconds());
        seconds.put("postprocess", phases.postprocessSeconds());
        return seconds;
    }

    private double elapsedSeconds() {
        return (System.nanoTime() - startNanos) / 1e9;
    }
}
