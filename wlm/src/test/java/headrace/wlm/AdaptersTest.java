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
        assertThat(worker.sent).containsExactly("REGISTER a /a");
        assertThat(started.isComplete()).isFalse();
        answer(worker, 200);
        assertThat(worker.sent).containsExactly("REGISTER a /a", "Submit 1");
        assertThat(started.succeeded()).isTrue();
    }

    @Test
    void anAdapterThatOneWorkerRefusesIsTakenFromTheOther() {
        Adapters adapters = startTwo();
        host.last().ready(4);
        Future<String> registered = adapters.register("late", LATE);
        answer(host.workers.get(0), 200);
        answer(host.workers.get(1), 424);
        answer(host.workers.get(0), 200);
        answer(host.workers.get(1), 200);
        assertThat(((Adapters.Refused) registered.cause()).status()).isEqualTo(424);
        assertThat(adapters.registered()).isEmpty();
        assertThat(host.workers.get(0).sent).containsExactly("REGISTER late /late", "UNREGISTER late /late");
    }

    @Test
    void aWorkerThatLoadsDuringAChangeGetsItAfterwards() {
        Adapters adapters = startTwo();
        adapters.register("late", LATE);
        host.last().ready(4);
        assertThat(host.last().sent).isEmpty();
        answer(host.workers.get(0), 200);
        assertThat(host.last().sent).containsExactly("REGISTER late /late");
    }

    @Test
    void anUpdateThatFailsIsUndone() {
        Adapters adapters = startTwo();
        adapters.register("late", LATE);
        answer(host.workers.get(0), 200);
        Future<String> updated = adapters.update("late", Map.of("src", "/other"));
        answer(host.workers.get(0), 424);
        assertThat(updated.isComplete()).isFalse();
        answer(host.workers.get(0), 200);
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

    @Test
    void aChangeThatAWorkerNeverAnswersTimesOut() {
        Future<String> registered = startTwo().register("late", LATE);
        host.pass(1000L * (FakeHost.PREDICT_SECONDS + 1));
        assertThat(host.workers.get(0).isGone).isTrue();
        assertThat(((Adapters.Refused) registered.cause()).status()).isEqualTo(503);
    }

    @Test
    void aModelDrainsOnlyAfterItsChangeIsAnswered() {
        Adapters adapters = startTwo();
        host.last().ready(4);
        adapters.register("late", LATE);
        Future<Void> drained = model.drain();
        host.pass(1000);
        assertThat(drained.isComplete()).isFalse();
        host.workers.forEach(worker -> answer(worker, 200));
        host.pass(1000);
        assertThat(drained.isComplete()).isTrue();
    }

    /** The second worker is still loading. */
    private Adapters startTwo() {
        host.adapters = Map.of();
        model.start(1);
        host.prepare(2, 2).ready(4);
        return model.adapters().orElseThrow();
    }

    private static void answer(FakeHost.Process worker, int status) {
        worker.onFrame.accept(new FromWorker.AdapterChanged(status, ""));
    }
}
