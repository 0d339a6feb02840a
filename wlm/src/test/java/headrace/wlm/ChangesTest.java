package headrace.wlm;

import static org.assertj.core.api.Assertions.assertThat;

import java.nio.file.Path;
import java.util.HashMap;
import java.util.Map;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;

class ChangesTest {
    private final Changes changes = new Changes();
    private final Map<Path, String> files = new HashMap<>();

    @ParameterizedTest
    @CsvSource({
        "labels.txt, true",
        "helper.py, true",
        "v2/weights.pt, true",
        "out/result.json, false",
        "app.log, false",
        ".git/index, false",
        "__pycache__/model.pyc, false",
    })
    void whatCountsWhileTheModelServes(String name, boolean counts) {
        write("model.py", "labels.txt", "app.log");
        load(true);
        write(name);
        assertThat(changes.isPending()).isEqualTo(counts);
    }

    @Test
    void aFileThatEachLoadRewritesStopsCounting() {
        write("model.py", "state.json");
        load(true, "state.json", "cache/index.db");
        assertThat(changes.isPending()).isTrue();
        load(true, "state.json", "cache/index.db");
        assertThat(changes.isPending()).isFalse();
    }

    @Test
    void withNoHandlerWeightsThatChangeDuringEveryLoadAreLoadedAgain() {
        write("config.json", "model.safetensors");
        for (int count = 0; count < 5; count++) {
            load(true, "model.safetensors");
            assertThat(changes.isPending()).isTrue();
        }
    }

    @Test
    void weightsThatAHandlerRewritesStillCountWhenTheUserReplacesThem() {
        write("model.py", "model.safetensors");
        for (int count = 0; count < 3; count++) {
            load(true, "model.safetensors");
            assertThat(changes.isPending()).isTrue();
        }
        load(true, "model.safetensors");
        assertThat(changes.isPending()).isFalse();
        write("model.safetensors");
        assertThat(changes.isPending()).isTrue();
    }

    @Test
    void afterAFailedLoadAnyNewFileIsTriedAndThenWatched() {
        write("model.py");
        load(true);
        write("model.py");
        load(false, "early.dat");
        assertThat(changes.isPending()).isTrue();
        load(false);
        write("late.dat");
        assertThat(changes.isPending()).isTrue();
        load(true);
        write("late.dat");
        assertThat(changes.isPending()).isTrue();
    }

    @Test
    void aNewFileThatComesWithAChangeHoldsTheLoadBack() {
        write("model.py");
        load(true);
        write("model.py");
        assertThat(write("large.dat")).isTrue();
    }

    private void load(boolean succeeds, String... written) {
        changes.startLoad();
        write(written);
        changes.endLoad(succeeds);
        write();
    }

    private boolean write(String... names) {
        for (String name : names) {
            files.merge(Path.of(name), "1", String::concat);
        }
        return changes.see(Map.copyOf(files));
    }
}
