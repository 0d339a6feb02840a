package headrace.wlm;

import static java.nio.charset.StandardCharsets.UTF_8;

import headrace.wlm.frames.FromWorker.End;
import headrace.wlm.frames.FromWorker.Head;
import headrace.wlm.frames.ToWorker.Submit;
import io.vertx.core.Future;
import io.vertx.core.Promise;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.TreeMap;
import java.util.function.Supplier;
import java.util.stream.Stream;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Keeps all of a model's workers holding the same adapters. Each change gives the workers' message, often empty. */
public final class Adapters {
    /** Why a change was not made. */
    public static final class Refused extends RuntimeException {
        private final int status;

        Refused(int status, String message) {
            super(message);
            this.status = status;
        }

        public int status() {
            return status;
        }
    }

    private static final Logger LOG = LoggerFactory.getLogger(Adapters.class);
    private static final String REGISTER = "register_adapter";
    private static final String UPDATE = "update_adapter";
    private static final String UNREGISTER = "unregister_adapter";

    private final Map<String, Map<String, String>> registered = new TreeMap<>();
    private final Supplier<Stream<Worker>> workers;
    private Future<?> lastChange = Future.succeededFuture();
    private long lastCallId; // Below zero, apart from those of requests.

    Adapters(Map<String, String> folders, Supplier<Stream<Worker>> workers) {
        this.workers = workers;
        folders.forEach((name, folder) -> registered.put(name, Map.of("name", name, "src", folder)));
    }

    /** The parameters of each, by its name. */
    public Map<String, Map<String, String>> registered() {
        return Collections.unmodifiableMap(registered);
    }

    public Future<String> register(String name, Map<String, String> parameters) {
        return inTurn(() -> registered.containsKey(name)
                ? Future.failedFuture(new Refused(409, "The adapter " + name + " already exists."))
                : callAll(REGISTER, parameters)
                        .onSuccess(ignored -> registered.put(name, parameters))
                        .recover(error -> undo(UNREGISTER, parameters, error)));
    }

    public Future<String> update(String name, Map<String, String> changes) {
        return change(UPDATE, name, changes);
    }

    public Future<String> unregister(String name, Map<String, String> parameters) {
        return change(UNREGISTER, name, parameters);
    }

    /** Gives a new worker every adapter, and then runs {@code open} before any other change is made. */
    Future<?> equip(Worker worker, boolean mustSucceed, Runnable open) {
        return inTurn(() -> {
            Future<String> done = Future.succeededFuture();
            for (Map<String, String> each : registered.values()) {
                done = done.compose(ignored -> call(worker, REGISTER, each).recover(error -> {
                    String message = "The adapter " + each.get("name") + " did not load: " + error.getMessage();
                    if (!mustSucceed) {
                        LOG.error("{}", message);
                    }
                    return mustSucceed ? Future.failedFuture(message) : Future.succeededFuture();
                }));
            }
            return done.andThen(result -> {
                if (result.succeeded()) {
                    open.run();
                }
            });
        });
    }

    private Future<String> change(String route, String name, Map<String, String> changes) {
        return inTurn(() -> {
            if (!registered.containsKey(name)) {
                return Future.failedFuture(new Refused(404, "There is no adapter " + name + "."));
            }
            Map<String, String> parameters = new HashMap<>(registered.get(name));
            parameters.putAll(changes);
            return UPDATE.equals(route)
                    ? callAll(route, parameters)
                            .onSuccess(ignored -> registered.put(name, parameters))
                            .recover(error -> undo(UPDATE, registered.get(name), error))
                    : callAll(route, parameters).onSuccess(ignored -> registered.remove(name));
        });
    }

    /** For the workers that made a change which another refused. */
    private Future<String> undo(String route, Map<String, String> parameters, Throwable error) {
        return callAll(route, parameters).transform(ignored -> Future.failedFuture(error));
    }

    private Future<String> inTurn(Supplier<Future<String>> change) {
        Promise<String> done = Promise.promise();
        Future<?> before = lastChange;
        lastChange = done.future();
        before.onComplete(ignored -> change.get().onComplete(done));
        return done.future();
    }

    private Future<String> callAll(String route, Map<String, String> parameters) {
        List<Worker> ready = workers.get().filter(each -> each.state() == Worker.State.READY).toList();
        List<Future<String>> calls = ready.stream().map(each -> call(each, route, parameters)).toList();
        if (calls.isEmpty() && !UNREGISTER.equals(route)) {
            return Future.failedFuture(new Refused(503, "No worker is ready to load the adapter."));
        }
        return Future.join(calls).map(all -> calls.isEmpty() ? "" : calls.get(0).result());
    }

    private Future<String> call(Worker worker, String route, Map<String, String> parameters) {
        Call call = new Call();
        if (worker.state() == Worker.State.UNLOADING) {
            call.onFailure(Job.Failure.WORKER_LOST);
        } else {
            Submit submit = new Submit(--lastCallId, route, "", parameters, new byte[0], 0, "", 0, new byte[0], "");
            Job job = new Job(submit, 0, Optional.empty(), call);
            job.neverRepeat();
            worker.submit(List.of(job));
        }
        return call.answer.future();
    }

    private static final class Call implements Job.Listener {
        private final Promise<String> answer = Promise.promise();
        private int status;
        private String message = "";

        @Override
        public void onHead(Head head) {
            status = head.status();
        }

        @Override
        public Future<Void> onBodyPart(byte[] data, boolean waits) {
            message = new String(data, UTF_8);
            return Future.succeededFuture();
        }

        @Override
        public void onEnd(End end) {
            answer.complete(message, status < 300 ? null : new Refused(status, message));
        }

        @Override
        public void onFailure(Job.Failure failure) {
            answer.fail(new Refused(503, "The worker stopped before it answered."));
        }
    }
}
