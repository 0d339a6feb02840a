package headrace.wlm;

import io.vertx.core.Vertx;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import java.util.function.Function;
import java.util.regex.Pattern;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Keeps the registry in step with a folder. It polls, because mounted volumes send no events. */
public final class ModelStore {
    private static final Logger LOG = LoggerFactory.getLogger(ModelStore.class);
    private static final int POLL_MILLIS = 500;
    private static final int QUIET_MILLIS = 2000;
    private static final Pattern NEVER_COUNTS = Pattern.compile("(.*/)?(\\.|__pycache__).*|.*\\.log");
    private static final Pattern ALWAYS_COUNTS = Pattern.compile(
            ".*(\\.(py|properties|safetensors|bin|onnx|gguf|jinja|whl)|requirements\\.txt|config\\.json)");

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

    /** What is there at the start. The caller loads it. */
    public List<ModelSource> open() {
        Map<Path, Map<Path, String>> found = StoreScan.scan(folder, false);
        found.forEach((path, files) -> {
            Entry entry = new Entry(path);
            entry.seen = files;
            entry.tried = files;
            entry.own.addAll(files.keySet());
            entries.put(path, entry);
        });
        return found.keySet().stream().map(path -> sourceOf.apply(path.toString())).toList();
    }

    public void watch(Vertx vertx) {
        long start = clock.millis();
        boolean holdsSeveral = entries.values().stream().anyMatch(e -> !e.path.equals(folder) && !e.own.isEmpty());
        vertx.executeBlocking(() -> StoreScan.scan(folder, holdsSeveral)).onComplete(result -> {
            // A store of very many files is looked at less often.
            clock.after(Math.max(POLL_MILLIS, 10 * (clock.millis() - start)), () -> watch(vertx));
            if (result.succeeded()) {
                result.result().keySet().forEach(path -> entries.computeIfAbsent(path, Entry::new));
                List.copyOf(entries.values()).forEach(e -> e.update(result.result().getOrDefault(e.path, Map.of())));
            }
        });
    }

    /** One directory or archive. */
    private final class Entry {
        private final Path path;
        /** The files that it was loaded with. A handler may write others, and that is no change. */
        private final Set<Path> own = new HashSet<>();
        private Map<Path, String> seen = Map.of();
        private Map<Path, String> tried = Map.of();
        private long changedAt;
        private boolean isLoading;

        Entry(Path path) {
            this.path = path;
        }

        void update(Map<Path, String> files) {
            if (!counted(files).equals(counted(seen))) {
                changedAt = clock.millis();
            }
            seen = files;
            if (isLoading || clock.millis() - changedAt < QUIET_MILLIS) {
                return;
            }
            try {
                if (counted(files).isEmpty()) {
                    remove();
                } else if (!counted(files).equals(counted(tried))) {
                    tried = files;
                    load(sourceOf.apply(path.toString()), counted(files).keySet());
                }
            } catch (LoadException e) {
                LOG.error("{} is not served: {}", path, e.getMessage());
            }
        }

        private void remove() {
            entries.remove(path);
            registry.listed().filter(this::isMine).toList().forEach(model -> {
                LOG.info("{} has left the store, and stops once its requests are answered", model.name());
                registry.unload(model);
            });
        }

        private void load(ModelSource source, Set<Path> files) {
            Optional<Model> old = registry.exactly(source);
            if (old.isPresent() && !isMine(old.get())) {
                throw new LoadException(old.get().source().shownUrl() + " has the same name");
            }
            isLoading = true;
            registry.replace(source).onComplete(result -> {
                isLoading = false;
                if (result.succeeded()) {
                    own.addAll(files);
                } else {
                    String outcome = old.isPresent() ? "keeps its old version" : "is not served";
                    LOG.error("{} {}: {}", source.name(), outcome, result.cause().getMessage());
                }
            });
        }

        private boolean isMine(Model model) {
            return model.source().url().equals(path.toString());
        }

        /** Until the first load everything counts, so that a copy is not taken for finished. */
        private Map<Path, String> counted(Map<Path, String> files) {
            Map<Path, String> counted = new HashMap<>(files);
            counted.keySet().removeIf(file -> !own.isEmpty() && (NEVER_COUNTS.matcher(file.toString()).matches()
                    || !(own.contains(file) || ALWAYS_COUNTS.matcher(file.toString()).matches())));
            return counted;
        }
    }
}
