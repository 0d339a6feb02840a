package headrace.wlm.settings;

import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;

/** A model's validated settings. Of two entries for one key the later wins, and an empty value means the default. */
public final class Settings {
    private final Map<String, Setting> entries = new LinkedHashMap<>();
    private final Map<String, String> values = new HashMap<>();

    public Settings(List<Setting> given) {
        for (Setting each : given) {
            Setting entry = new Setting(strip(each.key()), strip(each.value()), each.source());
            String key = Declaration.ALL.stream()
                    .filter(declaration -> declaration.isNamed(entry.key()))
                    .findFirst()
                    .map(Declaration::key)
                    .orElse(entry.key());
            entries.put(key, entry);
        }
        for (Declaration declaration : Declaration.ALL) {
            Setting entry = entries.get(declaration.key());
            boolean isSet = entry != null && !entry.value().isEmpty();
            values.put(declaration.key(), isSet ? declaration.read(entry) : declaration.defaultValue());
        }
    }

    /** What the user set, for the workers. */
    public List<Setting> entries() {
        return List.copyOf(entries.values());
    }

    public Optional<String> value(String key) {
        return Optional.ofNullable(values.get(key));
    }

    /** For a count that has a default. */
    public int count(String key) {
        return Integer.parseInt(value(key).orElseThrow());
    }

    /** Wider than String.strip(), which leaves the no-break spaces of text pasted from a web page. */
    private static String strip(String text) {
        return text.replaceAll("(?U)^\\s+|\\s+$", "");
    }
}
