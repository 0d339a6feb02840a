package headrace.wlm;

import static java.util.stream.Collectors.toSet;

import java.nio.file.Path;
import java.util.HashMap;
import java.util.HashSet;
import java.util.Map;
import java.util.Objects;
import java.util.Set;
import java.util.regex.Pattern;
import java.util.stream.Stream;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Tells the user's changes to a model's files from what its handler writes among them. */
final class Changes {
    private static final Logger LOG = LoggerFactory.getLogger(Changes.class);
    private static final int MAX_LOADS_FOR_WEIGHTS = 4;
    private static final Pattern IGNORED = Pattern.compile("(.*/)?(\\.|__pycache__).*|.*\\.log");
    /** An archive is one file, with an empty name. */
    private static final Pattern CODE = Pattern.compile(".*(\\.py|\\.properties|\\.whl|requirements\\.txt)|");
    private static final Pattern PYTHON = Pattern.compile(".*\\.py");
    private static final Pattern WEIGHTS = Pattern.compile(
            ".*(\\.(safetensors|bin|pt|pth|onnx|gguf|pkl|joblib|jinja)|(config|tokenizer|index)\\.json)");

    private final Set<Path> handlerFiles = new HashSet<>();
    private final Set<Path> newDuringLoad = new HashSet<>();
    private final Map<Path, Integer> numLoadsInARow = new HashMap<>(); // Consecutive loads that changed each file.
    private Map<Path, String> seen = Map.of();
    private Map<Path, String> tried = Map.of();
    private boolean hasLoaded;
    private boolean isLoading;
    private boolean isInUse;
    private boolean hasJustLoaded;

    /** Takes a stamp for each file. True if the user has changed any since the last call. */
    boolean see(Map<Path, String> files) {
        if (hasJustLoaded) {
            Set<Path> changed = differences(files, tried);
            numLoadsInARow.keySet().retainAll(changed);
            changed.forEach(file -> numLoadsInARow.merge(file, 1, Integer::sum));
            if (files.keySet().stream().anyMatch(file -> is(PYTHON, file))) { // Only a handler writes files.
                changed.stream().filter(file -> !is(CODE, file)).forEach(file -> suspectHandler(file, files.get(file)));
            }
            hasJustLoaded = false;
        }
        Set<Path> sinceLoad = differences(files, tried);
        // While the model's code runs and nothing else is changing, a new file that is not code or weights is output.
        if (isInUse && differences(files, tried).stream().allMatch(this::mayBeOutput)) {
            newDuringLoad.addAll(isLoading ? sinceLoad : Set.of());
            handlerFiles.addAll(sinceLoad);
        }
        boolean hasChanged = !differences(files, seen).isEmpty();
        seen = files;
        return hasChanged;
    }

    boolean isEmpty() {
        return differences(seen, Map.of()).isEmpty();
    }

    boolean isPending() {
        return !differences(seen, tried).isEmpty();
    }

    boolean hasNewCode() {
        return differences(seen, tried).stream().anyMatch(file -> is(CODE, file));
    }

    void startLoad() {
        tried = seen;
        isLoading = true;
        isInUse = true;
        newDuringLoad.clear();
    }

    /** After a failed load, files that appeared during it count as the user's: they may be what was missing. */
    void endLoad(boolean succeeded) {
        isLoading = false;
        isInUse = succeeded;
        hasLoaded |= succeeded;
        hasJustLoaded = succeeded;
        if (!succeeded) {
            handlerFiles.removeAll(newDuringLoad);
        }
    }

    /** A file that each load rewrites would cause loads for ever. Weights count again at their next change. */
    private void suspectHandler(Path file, String stamp) {
        if (!is(WEIGHTS, file) && numLoadsInARow.get(file) >= 2) {
            handlerFiles.add(file);
        } else if (numLoadsInARow.get(file) >= MAX_LOADS_FOR_WEIGHTS) {
            LOG.warn("{} has changed during {} loads in a row, so it is taken for the handler's own. If it is not,"
                    + " touch it to have it loaded", file, numLoadsInARow.remove(file));
            tried = new HashMap<>(tried);
            tried.compute(file, (name, old) -> stamp);
        }
    }

    private boolean mayBeOutput(Path file) {
        return !tried.containsKey(file) && !is(CODE, file) && !is(WEIGHTS, file);
    }

    /** Until the first load even hidden files count, because rsync gives a hidden name to a file that it is copying. */
    private Set<Path> differences(Map<Path, String> one, Map<Path, String> other) {
        return Stream.concat(one.keySet().stream(), other.keySet().stream())
                .filter(file -> !Objects.equals(one.get(file), other.get(file)))
                .filter(file -> !handlerFiles.contains(file) && !(hasLoaded && is(IGNORED, file)))
                .collect(toSet());
    }

    private static boolean is(Pattern kind, Path file) {
        return kind.matcher(file.toString()).matches();
    }
}
