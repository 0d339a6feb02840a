package headrace.wlm.settings;

import com.fasterxml.jackson.annotation.JsonIgnoreProperties;
import com.fasterxml.jackson.annotation.JsonProperty;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.IOException;
import java.io.InputStream;
import java.io.UncheckedIOException;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Objects;

/** One entry of settings.json, the file from which both languages learn the settings. */
@JsonIgnoreProperties("meaning")
record Declaration(
        String key,
        List<String> aliases,
        String type,
        List<String> choices,
        Map<String, String> synonyms,
        @JsonProperty("default") String defaultValue) {
    static final List<Declaration> ALL = load();

    Declaration {
        aliases = Objects.requireNonNullElse(aliases, List.of());
        choices = Objects.requireNonNullElse(choices, List.of("true", "false"));
        synonyms = Objects.requireNonNullElse(synonyms, Map.of());
    }

    boolean isNamed(String name) {
        return key.equalsIgnoreCase(name) || aliases.stream().anyMatch(name::equalsIgnoreCase);
    }

    /** The value in its one spelling. */
    String read(Setting setting) {
        if ("text".equals(type)) {
            return setting.value();
        }
        String word = setting.value().toLowerCase(Locale.ROOT);
        if ("count".equals(type)) {
            if (!word.matches("0*[1-9][0-9]{0,8}")) {
                throw new ConfigException(setting, "expected a whole number from 1 to 999999999");
            }
            return Integer.valueOf(word).toString();
        }
        word = synonyms.getOrDefault(word, word);
        if (!choices.contains(word)) {
            throw new ConfigException(setting, "expected one of " + String.join(", ", choices));
        }
        return word;
    }

    private static List<Declaration> load() {
        try (InputStream json = Declaration.class.getResourceAsStream("/settings.json")) {
            return List.of(new ObjectMapper().readValue(json, Declaration[].class));
        } catch (IOException e) {
            throw new UncheckedIOException(e);
        }
    }
}
