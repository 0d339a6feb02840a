package headrace.wlm;

import static headrace.wlm.frames.ToWorker.Action.REGISTER;
import static headrace.wlm.frames.ToWorker.Action.UNREGISTER;
import static headrace.wlm.frames.ToWorker.Action.UPDATE;

import headrace.wlm.frames.ToWorker.Action;
import headrace.wlm.frames.ToWorker.ChangeAdapter;
import io.vertx.core.Future;
import io.vertx.core.Promise;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import java.util.function.Supplier;
import java.util.stream.Stream;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Keeps all of a model's workers holding the same adapters. A change returns their message, often empty. */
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

    private final Map<String, Map<String, String>> registered = new TreeMap<>();
    private final Supplier<Stream<Worker>> workers;
    private Future<?> lastChange = Future.succeededFuture();

    Adapters(Map<String, String> folders, Supplier<Stream<Worker>> workers) {
        this.workers = workers;
        folders.forEach((name, folder) -> registered.put(name, Map.of("name", name, "src", folder)));
    }

    /** Each adapter's parameters, by the adapter's name. */
    public Map<String, Map<String, String>> registered() {
        return Collections.unmodifiableMap(registered);
    }

    public Future<String> register(String name, Map<String, String> parameters) {
        return enqueue(() -> registered.containsKey(name)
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
    Future<?> registerAllOn(Worker worker, boolean mustSucceed, Runnable open) {
        return enqueue(() -> {
            Future<String> done = Future.succeededFuture();
            for (Map<String, String> adapter : registered.values()) {
                done = done.compose(ignored -> call(worker, REGISTER, adapter).recover(error -> {
                    String message = "The adapter " + adapter.get("name") + " did not load: " + error.getMessage();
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

    private Future<String> change(Action action, String name, Map<String, String> changes) {
        return enqueue(() -> {
            if (!registered.containsKey(name)) {
                return Future.failedFuture(new Refused(404, "There is no adapter " + name + "."));
            }
            Map<String, String> parameters = new HashMap<>(registered.get(name));
            parameters.putAll(changes);
            return action == UPDATE
                    ? callAll(action, parameters)
                            .onSuccess(ignored -> registered.put(name, parameters))
                            .recover(error -> undo(UPDATE, registered.get(name), error))
                    : callAll(action, parameters).onSuccess(ignored -> registered.remove(name));
        });
    }

    /** Reverts a change that some workers made and another refused, and then fails with {@code error}. */
    private Future<String> undo(Action action, Map<String, String> parameters, Throwable error) {
        return callAll(action, parameters).transform(ignored -> Future.failedFuture(error));
    }

    private Future<String> enqueue(Supplier<Future<String>> change) {
        Promise<String> done = Promise.promise();
        Future<?> before = lastChange;
        lastChange = done.future();
        before.onComplete(ignored -> change.get().onComplete(done));
        return done.future();
    }

    private Future<String> callAll(Action action, Map<String, String> parameters) {
        List<Worker> ready = workers.get().filter(worker -> worker.state() == Worker.State.READY).toList();
        List<Future<String>> calls = ready.stream().map(worker -> call(worker, action, parameters)).toList();
        if (calls.isEmpty() && action != UNREGISTER) {
            return Future.failedFuture(new Refused(503, "No worker is ready to load the adapter."));
        }
        return Future.join(calls).map(all -> calls.isEmpty() ? "" : calls.get(0).result());
    }

    private Future<String> call(Worker worker, Action action, Map<String, String> parameters) {
        Map<String, String> options = new HashMap<>(parameters);
        ChangeAdapter change = new ChangeAdapter(action, options.remove("name"), options.remove("src"), options);
        return worker.changeAdapter(change).compose(
                answer -> answer.status() < 300
                        ? Future.succeededFuture(answer.message())
                        : Future.failedFuture(new Refused(answer.status(), answer.message())),
                error -> Future.failedFuture(new Refused(503, error.getMessage())));
    }
}
