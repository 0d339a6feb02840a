package headrace.wlm;

import static headrace.wlm.FakeHost.source;
import static org.assertj.core.api.Assertions.assertThat;

import java.util.List;
import java.util.stream.Stream;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;

class RegistryTest {
    private final FakeHost fake = new FakeHost();
    private final Registry registry = new Registry(fake.host, () -> { });

    @Test
    void aReplacementTakesOverWhenReadyAndTheOldOneAnswersItsQueue() {
        FakeHost.Process old = load("m", null);
        registry.replace(source("m", null));
        fake.prepare(1, 1);
        submit("m", 1);
        submit("m", 2);
        fake.last().ready(1);
        submit("m", 3);
        old.end(1);
        fake.pass(1000);
        old.end(2);
        fake.pass(1000);
        assertThat(fake.heard).containsExactly("1 ended", "2 ended");
        assertThat(old.isGone).isTrue();
        assertThat(fake.last().sent).containsExactly("Submit 3");
    }

    @Test
    void aReplacementThatFailsLeavesTheOldOne() {
        FakeHost.Process old = load("m", null);
        registry.replace(source("m", null));
        fake.prepare(1, 1).exit();
        submit("m", 1);
        assertThat(old.sent).containsExactly("Submit 1");
        assertThat(registry.running()).hasSize(1);
    }

    @Test
    void unloadingAStartupModelWhileItLoadsDoesNotFailTheStart() {
        registry.loadAtStartup(List.of(source("slow", null), source("m", null)), List.of());
        registry.unload(registry.pick("slow").orElseThrow());
        fake.prepare(1, 1).ready(1);
        assertThat(registry.hasStarted()).isTrue();
    }

    @Test
    void versionsThatCanAnswerTakeTurns() {
        load("org/m", "1");
        load("org/m", "2");
        registry.load(source("org/m", "3"));
        assertThat(Stream.of("org/m", "org/m", "org_m", "org/m/3"))
                .map(path -> registry.pick(path).orElseThrow().source().version())
                .containsExactly("1", "2", "1", "3");
        assertThat(registry.pick("org/m/4")).isEmpty();
    }

    @ParameterizedTest
    @CsvSource({
        "/opt/ml/model/, model",
        "file:///models/my-llm.tar.gz, my-llm",
        "https://user:secret@host/a/b.ZIP?signature=c/d, b",
        "s3://bucket/models/tiny/, tiny",
        "org/model-7b, org/model-7b",
    })
    void aModelIsNamedAfterItsPlace(String url, String name) {
        ModelSource source = new ModelSource(url, null, null, List.of(), List.of());
        assertThat(source.name()).isEqualTo(name);
        assertThat(source.shownUrl()).doesNotContain("secret", "signature");
    }

    private FakeHost.Process load(String name, String version) {
        registry.load(source(name, version));
        fake.prepare(1, 1).ready(1);
        return fake.last();
    }

    private void submit(String name, long id) {
        fake.submit(registry.pick(name).orElseThrow(), id);
    }
}
