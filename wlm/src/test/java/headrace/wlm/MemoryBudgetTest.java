package headrace.wlm;

import static headrace.wlm.FakeHost.source;
import static org.assertj.core.api.Assertions.assertThat;

import headrace.wlm.frames.FromWorker;
import headrace.wlm.frames.MemoryPlan;
import headrace.wlm.frames.ToWorker;
import io.vertx.core.Future;
import java.util.List;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

class MemoryBudgetTest {
    private static final long MIB = 1 << 20;

    private final FakeHost fake = new FakeHost();
    private final Registry registry = new Registry(fake.host, () -> { });

    @BeforeEach
    void leaveRoomForTwo() {
        fake.memory = new MemoryPlan(1000 * MIB, 400 * MIB, 0);
    }

    @Test
    void theIdleModelThatWasUsedLongestAgoMakesRoom() {
        List.of("a", "b", "c").forEach(name -> add(name, 0));
        FakeHost.Process first = wake("a", 1);
        FakeHost.Process second = wake("b", 2);
        second.end(2);
        fake.pass(100);
        first.end(1);
        assertThat(wake("c", 3).sent).containsExactly("Submit 3");
        assertThat(List.of(first.isGone, second.isGone)).containsExactly(false, true);
    }

    @Test
    void aBusyModelFinishesItsJobsAndThenWaitsForItsOwnTurn() {
        List.of("a", "b", "c").forEach(name -> add(name, 0));
        FakeHost.Process first = wake("a", 1);
        wake("b", 2);
        submit("c", 3);
        submit("a", 4);
        fake.pass(10_000);
        assertThat(fake.workers).hasSize(2).noneMatch(worker -> worker.isGone);
        first.end(1);
        fake.pass(500);
        assertThat(((ToWorker.Load) fake.last().first).modelName()).isEqualTo("c");
        assertThat(fake.heard).containsExactly("1 ended");
    }

    @Test
    void whatCannotFitIsRefusedAndALazyModelsRequestWaitsForAWhile() {
        add("a", 1);
        fake.last().ready(1);
        add("b", 1);
        fake.last().ready(1);
        assertThat(((LoadException) add("c", 1).cause()).kind()).isEqualTo(FromWorker.Cause.MEMORY);
        add("lazy", 0);
        submit("lazy", 1);
        fake.pass(FakeHost.PREDICT_SECONDS * 1000 + 500);
        submit("lazy", 2);
        registry.unload(registry.pick("a").orElseThrow());
        fake.pass(11_000);
        fake.last().ready(1);
        assertThat(fake.heard).containsExactly("1 NO_MEMORY");
        assertThat(fake.last().sent).containsExactly("Submit 2");
    }

    @Test
    void aShortageThatOnlyTheWorkerSeesNeverFailsTheModel() {
        add("a", 1);
        fake.last().ready(1);
        fake.last().exit();
        for (int attempt = 0; attempt < 10; attempt++) {
            fake.last().onFrame.accept(new FromWorker.LoadFailed("Full.", FromWorker.Cause.MEMORY));
            fake.last().exit();
            fake.pass(11_000);
        }
        fake.last().ready(1);
        assertThat(registry.pick("a").orElseThrow().state()).isEqualTo(Model.State.READY);
    }

    @Test
    void aWorkerThatWasSlowToLoadServesForAsLongBeforeItMakesRoom() {
        fake.memory = new MemoryPlan(500 * MIB, 400 * MIB, 0);
        List.of("a", "b").forEach(name -> add(name, 0));
        List.of(1L, 2L, 3L).forEach(id -> submit("a", id));
        submit("b", 4);
        fake.pass(10_000);
        fake.last().ready(1);
        for (long id = 1; id <= 3; id++) {
            fake.pass(2000);
            fake.last().end(id);
        }
        assertThat(fake.heard).containsExactly("1 ended", "2 ended", "3 ended");
    }

    @Test
    void noOtherModelTakesTheMemoryOfAWorkerThatWillBeReplaced() {
        fake.memory = new MemoryPlan(500 * MIB, 400 * MIB, 0);
        add("a", 1);
        add("lazy", 0);
        submit("lazy", 1);
        for (int crash = 0; crash < 2; crash++) {
            fake.last().ready(1);
            fake.last().exit();
        }
        fake.pass(5000);
        assertThat(fake.workers).map(worker -> ((ToWorker.Load) worker.first).modelName()).containsOnly("a");
    }

    @Test
    void cachesShareWhatTheClaimsLeave() {
        for (String name : List.of("a", "b")) {
            add(name, 1);
            fake.last().onFrame.accept(new FromWorker.Ready(1, 128, 1, false, true, true, 1, null, 0, 20 * MIB));
        }
        fake.pass(200);
        assertThat(fake.workers).allMatch(worker -> worker.sent.contains("LimitCache 100"));
    }

    private Future<Void> add(String name, int minWorkers) {
        Future<Void> loaded = registry.load(source(name, null));
        fake.prepare(minWorkers, 1);
        return loaded;
    }

    private FakeHost.Process wake(String name, long id) {
        submit(name, id);
        fake.pass(500);
        fake.last().ready(1);
        return fake.last();
    }

    private void submit(String name, long id) {
        fake.submit(registry.pick(name).orElseThrow(), id);
    }
}
