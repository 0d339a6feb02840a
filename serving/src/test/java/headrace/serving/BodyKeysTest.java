package headrace.serving;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.assertj.core.api.Assertions.assertThat;

import java.util.Optional;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;

class BodyKeysTest {
    @ParameterizedTest
    @CsvSource(delimiter = '|', textBlock = """
            {"messages": [{"model": "inner"}], "model": "outer"} | outer | true
            {"inputs": "x", "parameters": {"prompt": "y"}}       |       | false
            {"prompt": null, "inputs": "x", "model": 5}          |       | false
            {"model": "cut", "prompt": "x", "n":                 | cut   | true
            ["model", "x"]                                       |       | false
            ''                                                   |       | false
            """)
    void onlyTopLevelKeysCount(String body, String model, boolean isOpenAi) {
        assertThat(BodyKeys.of(body.getBytes(UTF_8))).isEqualTo(new BodyKeys(Optional.ofNullable(model), isOpenAi));
    }
}
