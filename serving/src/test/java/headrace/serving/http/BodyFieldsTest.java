package headrace.serving.http;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.assertj.core.api.Assertions.assertThat;

import java.util.Optional;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;

class BodyFieldsTest {
    @ParameterizedTest
    @CsvSource(delimiter = '|', textBlock = """
            {"messages": [{"model": "inner"}], "model": "outer"} | outer | 0  | true
            {"inputs": "x", "parameters": {"prompt": "y"}}       |       | 0  | false
            {"prompt": null, "model": 5, "priority": "1"}        |       | 0  | false
            {"priority": -3, "metadata": {"priority": 4}}        |       | -3 | false
            {"model": "cut", "prompt": "x", "n":                 | cut   | 0  | true
            ["model", "x"]                                       |       | 0  | false
            ''                                                   |       | 0  | false
            """)
    void onlyTopLevelKeysCount(String body, String model, long priority, boolean isOpenAi) {
        assertThat(BodyFields.of(body.getBytes(UTF_8)))
                .isEqualTo(new BodyFields(Optional.ofNullable(model), priority, Optional.empty(), "", isOpenAi));
    }
}
