package headrace.wlm;

import static org.assertj.core.api.Assertions.assertThat;

import headrace.wlm.frames.FromWorker;
import io.vertx.core.Future;
import java.util.Map;
import org.junit.jupiter.api.Test;

class AdaptersTest {
    private static final Map<String, String> LATE = Map.of("name", "late", "src", "/late");

    private final FakeHost host = new FakeHost();
    private final Model model = new Model(FakeHost.source("tiny", null), host.host, new Totals());

    @Test
    void aWorkerGetsNoRequestUntilItHasTheAdapters() {
        host.adapters = Map.of("a", "/a");
        Future<Void> started = model.start(1);
        FakeHost.Process worker = host.prepare(1, 1);
        host.submit(model, 1);
        worker.ready(4);
        assertThat(worker.sent).containsExactly("Submit -1");
        assertThat(started.isComplete()).isFalse();
        answer(worker, -1, 200);
        assertThat(worker.sent).containsExactly("Submit -1", "Submit 1");
        assertThat(started.succeeded()).isTrue();
    }

    @Test
    void anAdapterThatOneWorkerRefusesIsTakenFromTheOther() {
        Adapters adapters = startTwo();
        host.last().ready(4);
        Future<String> registered = adapters.register("late", LATE);
        answer(host.workers.get(0), -1, 200);
        answer(host.workers.get(1), -2, 424);
        answer(host.workers.get(0), -3, 200);
        answer(host.workers.get(1), -4, 200);
        assertThat(((Adapters.Refused) registered.cause()).status()).isEqualTo(424);
        assertThat(adapters.registered()).isEmpty();
    }

    @Test
    void aWorkerThatLoadsDuringAChangeGetsItAfterwards() {
        Adapters adapters = startTwo();
        adapters.register("late", LATE);
        host.last().ready(4);
        assertThat(host.last().sent).isEmpty();
        answer(host.workers.get(0), -1, 200);
        assertThat(host.last().sent).containsExactly("Submit -2");
    }

    @Test
    void anUpdateThatFailsIsUndone() {
        Adapters adapters = startTwo();
        adapters.register("late", LATE);
        answer(host.workers.get(0), -1, 200);
        Future<String> updated = adapters.update("late", Map.of("src", "/other"));
        answer(host.workers.get(0), -2, 424);
        assertThat(updated.isComplete()).isFalse();
        answer(host.workers.get(0), -3, 200);
        assertThat(updated.failed()).isTrue();
        assertThat(adapters.registered()).containsEntry("late", LATE);
    }

    @Test
    void anAdapterThatNoWorkerHasTriedIsNotRegistered() {
        host.adapters = Map.of();
        model.start(1);
        host.prepare(1, 1);
        Future<String> registered = model.adapters().orElseThrow().register("late", LATE);
        assertThat(((Adapters.Refused) registered.cause()).status()).isEqualTo(503);
    }

    /** The second is still loading. */
    private Adapters startTwo() {
        host.adapters = Map.of();
        model.start(1);
        host.prepare(2, 2).ready(4);
        return model.adapters().orElseThrow();
    }

    private static void answer(FakeHost.Process worker, long id, int status) {
        worker.onFrame.accept(new FromWorker.Head(id, status, "", Map.of(), false, new byte[0], new byte[0]));
        worker.end(id);
    }
}
