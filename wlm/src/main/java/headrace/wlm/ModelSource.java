package headrace.wlm;

import headrace.wlm.settings.PropertiesFile;
import headrace.wlm.settings.Setting;
import headrace.wlm.settings.Settings;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Objects;
import java.util.Optional;

/** A model as the user named it. One that was named by its Hub id has no directory. */
public record ModelSource(String name, Optional<Path> directory, Settings settings) {
    /** {@code overrides} rank above the directory's serving.properties. */
    public static ModelSource resolve(String argument, List<Setting> overrides) {
        Optional<Path> directory =
                Optional.of(Path.of(argument).toAbsolutePath().normalize()).filter(Files::isDirectory);
        List<Setting> entries = new ArrayList<>();
        if (directory.isEmpty()) {
            entries.add(new Setting("option.model_id", argument, "command line"));
        }
        directory.map(path -> path.resolve("serving.properties"))
                .filter(Files::exists)
                .ifPresent(file -> entries.addAll(PropertiesFile.read(file)));
        entries.addAll(overrides);
        String name = directory.map(path -> Objects.toString(path.getFileName(), "model")).orElse(argument);
        return new ModelSource(name, directory, new Settings(entries));
    }
}
