package headrace.wlm;

import headrace.wlm.frames.FromWorker.Cause;
import io.vertx.core.Future;
import io.vertx.core.Vertx;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.function.Function;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Keeps the registry in step with a folder. It polls, because mounted volumes send no events. */
public final class ModelStore {
    private static final Logger LOG = LoggerFactory.getLogger(ModelStore.class);
    private static final int POLL_MILLIS = 500;
    private static final int QUIET_MILLIS = 2000;
    private static final int MEMORY_RETRY_MILLIS = 60_000;

    private final Path folder;
    private final Registry registry;
    private final Clock clock;
    private final Function<String, ModelSource> sourceOf;
    private final Map<Path, Entry> entries = new HashMap<>();

    public ModelStore(Path folder, Registry registry, Clock clock, Function<String, ModelSource> sourceOf) {
        this.folder = folder;
        this.registry = registry;
        this.clock = clock;
        this.sourceOf = sourceOf;
    }

    /** Returns the models that are in the store at startup, for the caller to load. */
    public List<ModelSource> open() {
        Map<Path, Map<Path, String>> found = StoreScan.scan(folder, false);
        found.forEach((path, files) -> {
            Entry entry = new Entry(path);
            entry.changes.see(files);
            entry.changes.startLoad();
            entry.changes.endLoad(true);
            entry.hasServed = true;
            entry.isFromStartup = true;
            entry.changedAt = clock.millis();
            entries.put(path, entry);
        });
        return found.keySet().stream().map(path -> sourceOf.apply(path.toString())).toList();
    }

    public void watch(Vertx vertx) {
        long start = clock.millis();
        boolean holdsSeveral =
                entries.values().stream().anyMatch(entry -> !entry.path.equals(folder) && entry.hasServed);
        vertx.executeBlocking(() -> StoreScan.scan(folder, holdsSeveral)).onComplete(result -> {
            // A store of very many files is looked at less often.
            clock.after(Math.max(POLL_MILLIS, 10 * (clock.millis() - start)), () -> watch(vertx));
            if (result.succeeded()) {
                Map<Path, Map<Path, String>> found = result.result();
                found.keySet().forEach(path -> entries.computeIfAbsent(path, Entry::new));
                List.copyOf(entries.values()).forEach(entry -> entry.update(found.getOrDefault(entry.path, Map.of())));
            }
        });
    }

    /** One directory or archive. */
    private final class Entry {
        private final Path path;
        private final Changes changes = new Changes();
        private long changedAt;
        private boolean isLoading;
        private boolean hasServed;
        private boolean isFromStartup;
        private long retryAt = Long.MAX_VALUE;

        Entry(Path path) {
            this.path = path;
        }

        void update(Map<Path, String> files) {
            if (isFromStartup) {
                isFromStartup = false;
                models().stream().flatMap(model -> model.startFailure().stream()).findFirst().ifPresent(this::endLoad);
            }
            if (changes.see(files)) {
                changedAt = clock.millis();
            }
            if (clock.millis() - changedAt < QUIET_MILLIS) {
                return;
            }
            if (isLoading) {
                if (changes.isEmpty() || changes.hasNewCode()) { // The load may be stuck in code that is now fixed.
                    models().stream().filter(model -> model.state() == Model.State.LOADING).forEach(registry::unload);
                }
            } else if (changes.isEmpty()) {
                entries.remove(path);
                LOG.info("{} has left the store, and stops once its requests are answered", path);
                models().forEach(registry::unload);
            } else if (changes.isPending() || clock.millis() >= retryAt) {
                load();
            }
        }

        private void load() {
            isLoading = true;
            retryAt = Long.MAX_VALUE;
            changes.startLoad();
            Future.succeededFuture().compose(ignored -> replace(sourceOf.apply(path.toString()))).onComplete(result -> {
                isLoading = false;
                hasServed |= result.succeeded();
                endLoad(result.cause());
                if (result.failed()) {
                    boolean hasOld = models().stream().anyMatch(Model::canAnswer);
                    String outcome = hasOld ? "keeps its old version" : "is not served";
                    LOG.error("{} {}: {}", path, outcome, result.cause().getMessage());
                }
            });
        }

        /** {@code failure} is null if it has loaded. */
        private void endLoad(Throwable failure) {
            changes.endLoad(failure == null);
            if (failure instanceof LoadException known && known.kind() == Cause.MEMORY) {
                retryAt = clock.millis() + MEMORY_RETRY_MILLIS;
            }
        }

        private Future<Void> replace(ModelSource source) {
            Optional<Model> other = registry.exactly(source).filter(model -> !models().contains(model));
            return other.isEmpty()
                    ? registry.replace(source)
                    : Future.failedFuture(other.get().source().shownUrl() + " has the same name");
        }

        private List<Model> models() {
            return registry.running().filter(model -> model.source().url().equals(path.toString())).toList();
        }
    }
}
