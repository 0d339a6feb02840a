package headrace.wlm;

import java.io.File;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.FileVisitOption;
import java.nio.file.FileVisitResult;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.SimpleFileVisitor;
import java.nio.file.attribute.BasicFileAttributes;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import java.util.Set;
import java.util.TreeMap;
import java.util.regex.Pattern;

/** Lists the models in a store, each with a stamp for every one of its files. The scan blocks. */
final class StoreScan {
    private static final Pattern MARKS_A_MODEL = Pattern.compile(
            "serving\\.properties|model\\.onnx|"
                    + "config\\.(json|pbtxt)|workflow\\.\\w+|MAR-INF|.*\\.(py|pt|pb|joblib|pkl)");
    private static final Pattern IS_NO_MODEL = Pattern.compile("\\..*|__\\w+|lost\\+found|.*(\\.tmp|\\.part|~)");
    private static final int MAX_DEPTH = 8;

    private StoreScan() {}

    /** The store is itself one model if it has a model's files, unless it is known to hold several. */
    static Map<Path, Map<Path, String>> scan(Path store, boolean holdsSeveral) {
        List<File> children = Arrays.stream(Objects.requireNonNullElse(store.toFile().listFiles(), new File[0]))
                .filter(child -> !IS_NO_MODEL.matcher(child.getName()).matches())
                .toList();
        boolean isOneModel = !holdsSeveral && children.stream()
                .filter(child -> child.isFile() || "MAR-INF".equals(child.getName()))
                .anyMatch(child -> MARKS_A_MODEL.matcher(child.getName()).matches());
        Map<Path, Map<Path, String>> models = new TreeMap<>();
        for (File model : isOneModel ? List.of(store.toFile()) : children) {
            if (model.isDirectory() || ModelSource.ONE_FILE.matcher(model.getName()).find()) {
                models.put(model.toPath(), stamps(model.toPath()));
            }
        }
        models.values().removeIf(Map::isEmpty);
        return models;
    }

    private static Map<Path, String> stamps(Path model) {
        Map<Path, String> stamps = new HashMap<>();
        try {
            Files.walkFileTree(model, Set.of(FileVisitOption.FOLLOW_LINKS), MAX_DEPTH, new SimpleFileVisitor<>() {
                @Override
                public FileVisitResult visitFile(Path file, BasicFileAttributes status) {
                    stamp(file, status).ifPresent(stamp -> stamps.put(model.relativize(file), stamp));
                    return FileVisitResult.CONTINUE;
                }

                @Override
                public FileVisitResult visitFileFailed(Path file, IOException error) {
                    return FileVisitResult.CONTINUE; // The file has just been removed, or is a loop of links.
                }
            });
        } catch (IOException e) {
            throw new UncheckedIOException(e);
        }
        return stamps;
    }

    /** As in identity.py. The ctime shows a copy that has kept the size and the mtime, as by {@code cp -p}. */
    private static Optional<String> stamp(Path file, BasicFileAttributes status) {
        try {
            Object changed = status.isSymbolicLink() ? "nowhere" : Files.getAttribute(file, "unix:ctime");
            return Optional.of(status.size() + " " + status.fileKey() + " " + changed);
        } catch (IOException e) {
            return Optional.empty(); // The file has just been removed.
        }
    }
}
