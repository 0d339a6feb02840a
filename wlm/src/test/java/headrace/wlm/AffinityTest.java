package headrace.wlm;

import static org.assertj.core.api.Assertions.assertThat;

import java.util.List;
import java.util.Optional;
import java.util.stream.IntStream;
import org.junit.jupiter.api.Test;

class AffinityTest {
    private final Affinity affinity = new Affinity();

    @Test
    void newKeysAreSpreadOverIdleWorkersAndThenStay() {
        assertThat(IntStream.range(0, 6).map(key -> choose(key, 0, 0, 0))).containsExactly(1, 2, 3, 1, 2, 3);
        assertThat(IntStream.range(0, 6).map(key -> choose(key, 4, 0, 2))).containsExactly(1, 2, 3, 1, 2, 3);
        assertThat(choose(6, 4, 1, 2)).isEqualTo(2);
    }

    @Test
    void aKeyMovesForGoodWhenItsWorkerIsMuchBusier() {
        assertThat(List.of(choose(7, 0, 0), choose(7, 10, 3), choose(7, 11, 3), choose(7, 0, 1)))
                .containsExactly(1, 1, 2, 2);
    }

    @Test
    void theLongestUnusedKeyIsForgotten() {
        choose(-1, 0, 1);
        choose(-2, 0, 1);
        choose(-1, 0, 1);
        IntStream.range(1, 1 << 16).forEach(key -> choose(key, 0, 1));
        assertThat(List.of(choose(-1, 1, 0), choose(-2, 1, 0))).containsExactly(1, 2);
    }

    @Test
    void aKeyDoesNotWaitForAWorkerThatIsFullOrLost() {
        FakeHost fake = new FakeHost();
        Model model = new Model(FakeHost.source("tiny", null), fake.host, new Totals());
        model.start(1);
        fake.prepare(2, 2).readyToGenerate(2);
        fake.last().readyToGenerate(2);
        IntStream.of(1, 2, 3).forEach(id -> fake.submit(model, id, 0, Optional.of(7)));
        assertThat(fake.workers.get(0).sent).containsExactly("Submit 1", "Submit 2");
        assertThat(fake.workers.get(1).sent).containsExactly("Submit 3");
        fake.workers.get(0).end(1);
        fake.workers.get(1).exit();
        assertThat(fake.workers.get(0).sent).endsWith("Submit 3");
    }

    private int choose(int key, int... numJobs) {
        IntStream places = IntStream.range(0, numJobs.length);
        return affinity.choose(key, places.mapToObj(n -> new Affinity.Candidate(n + 1, numJobs[n])).toList());
    }
}
