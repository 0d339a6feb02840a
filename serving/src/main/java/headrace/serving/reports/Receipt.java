package headrace.serving.reports;

import headrace.wlm.Job;
import headrace.wlm.frames.FromWorker.End;
import headrace.wlm.frames.FromWorker.Phases;
import io.vertx.core.http.HttpServerRequest;
import java.time.Instant;
import java.util.LinkedHashMap;
import java.util.Map;

/** Collects what becomes of one request, and is reported once. */
public final class Receipt {
    /** The status of a request whose client left first. */
    public static final int CLIENT_LEFT = 499;

    private static final int MAX_PATH_CHARACTERS = 256;

    final String id;
    final HttpServerRequest request;
    final Instant received = Instant.now();
    String route;
    String model; // Null unless it has reached one.
    String keyName;
    Integer workerId;
    int numResumptions;
    int numGeneratedTokens;
    int status;
    Job.Failure failure;
    End end = End.NOTHING;
    double totalSeconds;
    private final Reports reports;
    private final long startNanos = System.nanoTime();
    private double readingSeconds;
    private double lastTokenSeconds;

    Receipt(Reports reports, HttpServerRequest request, String id) {
        this.reports = reports;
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
        readingSeconds = elapsedSeconds();
    }

    public void onWorker(int given) {
        numResumptions += workerId == null ? 0 : 1;
        workerId = given;
    }

    public void onTokens(int count) {
        double now = elapsedSeconds();
        reports.metrics().onTokens(model, count, numGeneratedTokens == 0, now - lastTokenSeconds);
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
            reports.report(this);
        }
    }

    boolean hasSucceeded() {
        return status < 400 && failure == null;
    }

    /** A client chose it, so it is cut down to one short line. */
    String path() {
        String path = String.valueOf(request.path());
        return path.substring(0, Math.min(path.length(), MAX_PATH_CHARACTERS)).replaceAll("\\P{Print}", "?");
    }

    double preprocessSeconds() {
        return readingSeconds + end.phases().preprocessSeconds();
    }

    double inferenceSeconds() {
        return end.phases().promptSeconds() + end.phases().decodeSeconds() + end.phases().postprocessSeconds();
    }

    /** All that no worker accounts for. That includes any time on a worker that was lost. */
    double queueSeconds() {
        return Math.max(0, totalSeconds - preprocessSeconds() - inferenceSeconds());
    }

    /** In their order. */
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
