package headrace.wlm.settings;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatThrownBy;
import static org.junit.jupiter.api.DynamicTest.dynamicTest;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.File;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.stream.Stream;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.TestFactory;
import org.junit.jupiter.api.io.TempDir;

class SettingsTest {
    @TestFactory
    Stream<DynamicTest> readsTheSamplesAsPythonDoes(@TempDir Path folder) throws IOException {
        JsonNode samples = new ObjectMapper().readTree(new File(System.getProperty("samples"), "properties.json"));
        Path file = folder.resolve("serving.properties");
        return samples.valueStream().map(sample -> dynamicTest(sample.get("name").asText(), () -> check(sample, file)));
    }

    private static void check(JsonNode sample, Path file) throws IOException {
        Files.write(file, sample.get("text").asText().getBytes(sample.path("encoding").asText("UTF-8")));
        if (sample.has("error")) {
            assertThatThrownBy(() -> new Settings(PropertiesFile.read(file)))
                    .isInstanceOf(ConfigException.class)
                    .hasMessage(file + ": " + sample.get("error").asText());
        } else {
            Settings settings = new Settings(PropertiesFile.read(file));
            sample.get("values").forEachEntry((key, value) ->
                    assertThat(settings.value(key).orElse(null)).as(key).isEqualTo(value.textValue()));
        }
    }
}
