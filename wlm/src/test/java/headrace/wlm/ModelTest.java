package headrace.wlm;

import static org.assertj.core.api.Assertions.assertThat;

import headrace.wlm.frames.Device;
import headrace.wlm.frames.FromWorker;
import headrace.wlm.frames.ToWorker;
import io.vertx.core.Future;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.stream.LongStream;
import org.junit.jupiter.api.Test;

class ModelTest {
    private final FakeHost fake = new FakeHost();
    private final Totals totals = new Totals();
    private final Model model = new Model(FakeHost.source("tiny", null), fake.host, totals);
    private final Future<Void> started = model.start(1);

    @Test
    void aWorkerGetsNoMoreThanItsCapacityAndTheSurplusIsRefused() {
        fake.prepare(1, 1).ready(1);
        submit(1, 2, 3, 4, 5, 6);
        assertThat(fake.heard).containsExactly("6 QUEUE_FULL");
        assertThat(fake.last().sent).containsExactly("Submit 1");
        fake.last().end(1);
        assertThat(fake.last().sent).containsExactly("Submit 1", "Submit 2");
    }

    @Test
    void theQueueGoesByPriorityAndThenByAge() {
        fake.prepare(1, 1).ready(1);
        submit(1);
        fake.submit(model, 2, 5);
        submit(3, 4);
        fake.submit(model, 5, -1);
        LongStream.of(1, 5, 3, 4).forEach(fake.last()::end);
        assertThat(fake.last().sent).containsExactly("Submit 1", "Submit 5", "Submit 3", "Submit 4", "Submit 2");
    }

    @Test
    void keysTakeTurnsWhateverTheirPriorities() {
        fake.prepare(1, 1).ready(1);
        LongStream.of(1, 2, 3).forEach(id -> fake.submit(model, id, -9, Optional.empty(), "greedy"));
        LongStream.of(4, 5).forEach(id -> fake.submit(model, id, 0, Optional.empty(), "modest"));
        LongStream.of(1, 4, 2, 5).forEach(fake.last()::end);
        assertThat(fake.last().sent).containsExactly("Submit 1", "Submit 4", "Submit 2", "Submit 5", "Submit 3");
    }

    @Test
    void theKeyThatHasFilledTheQueueGivesWayDownToAnEqualShare() {
        fake.prepare(1, 1).ready(1);
        LongStream.rangeClosed(1, 5).forEach(id -> fake.submit(model, id, 0, Optional.empty(), "greedy"));
        LongStream.rangeClosed(6, 8).forEach(id -> fake.submit(model, id, 0, Optional.empty(), "modest"));
        assertThat(fake.heard).containsExactly("5 QUEUE_FULL", "4 QUEUE_FULL", "8 QUEUE_FULL");
    }

    @Test
    void aWorkerThatJoinsOthersIsToldTheirContextLength() {
        fake.prepare(2, 2).ready(1);
        assertThat(fake.workers).map(worker -> ((ToWorker.Load) worker.first).maxModelLen()).containsExactly(null, 128);
    }

    @Test
    void aWorkerIsAddedWhenJobsWaitInsideTheOthers() {
        fake.prepare(1, 2).ready(8);
        submit(1, 2);
        fake.last().onFrame.accept(new FromWorker.Heartbeat(1, 1, 1, 0, 0, 0, 0, 0, 0));
        fake.pass(100);
        assertThat(fake.workers).hasSize(2);
    }

    @Test
    void aJobCancelledInTheQueueNeverRuns() {
        fake.prepare(1, 1).ready(1);
        submit(1);
        model.cancel(fake.submit(model, 2));
        submit(3);
        fake.last().end(1);
        assertThat(fake.last().sent).containsExactly("Submit 1", "Submit 3");
    }

    @Test
    void aCancelledJobHoldsItsPlaceUntilItsEndAndThenCannotBeCancelled() {
        fake.prepare(1, 1).ready(1);
        Job job = fake.submit(model, 1);
        model.cancel(job);
        submit(2);
        assertThat(fake.last().sent).containsExactly("Submit 1", "Cancel 1");
        fake.last().end(1);
        model.cancel(job);
        assertThat(fake.last().sent).containsExactly("Submit 1", "Cancel 1", "Submit 2");
    }

    @Test
    void theLeastBusyWorkerIsChosen() {
        fake.prepare(2, 2).ready(4);
        assertThat(model.state()).isEqualTo(Model.State.LOADING);
        fake.last().ready(4);
        submit(1, 2);
        fake.last().end(2);
        submit(3);
        assertThat(fake.last().sent).containsExactly("Submit 2", "Submit 3");
    }

    @Test
    void aBatchGoesWhenItIsFullOrItsFirstJobHasWaitedAndTheWorkerIsIdle() {
        fake.prepare(1, 1).onFrame.accept(new FromWorker.Ready(3, null, 3, true, false, false, 1, null, 0, 0));
        submit(1);
        fake.pass(FakeHost.BATCH_DELAY_MILLIS - 1);
        submit(2);
        assertThat(fake.last().sent).isEmpty();
        fake.pass(1);
        submit(3, 4, 5, 6);
        fake.last().end(1);
        assertThat(fake.last().sent).containsExactly("Batch 1 2");
        fake.last().end(2);
        assertThat(fake.last().sent).containsExactly("Batch 1 2", "Batch 3 4 5");
    }

    @Test
    void workersAreAddedOneAtATimeUnderABacklogAndGoWhenIdle() {
        fake.prepare(1, 3).ready(1);
        submit(1, 2, 3, 4);
        for (int count = 2; count <= 3; count++) {
            fake.pass(1000);
            assertThat(fake.workers).hasSize(count);
            fake.last().ready(1);
        }
        fake.pass(1000);
        List.of(0, 1, 2).forEach(number -> fake.workers.get(number).end(number + 1));
        fake.workers.get(0).end(4);
        fake.pass(FakeHost.IDLE_SECONDS * 1000 - 500);
        assertThat(model.workers()).hasSize(3);
        fake.pass(1000);
        assertThat(model.workers()).hasSize(1);
        assertThat(totals.numRestarts).isZero();
    }

    @Test
    void withAMinimumOfNoneARequestStartsAWorker() {
        fake.prepare(0, 1);
        assertThat(model.state()).isEqualTo(Model.State.READY);
        fake.pass(FakeHost.IDLE_SECONDS * 1000 + 500);
        assertThat(model.workers()).isEmpty();
        submit(1);
        fake.pass(500);
        fake.last().ready(1);
        assertThat(fake.last().sent).containsExactly("Submit 1");
    }

    @Test
    void eachDeviceGetsItsMinimumAndAllShareTheCores() {
        Device first = new Device("gpu", List.of(0));
        Device second = new Device("gpu", List.of(1));
        fake.prepare(1, 2, first, second);
        List<ToWorker.Load> loads = fake.workers.stream().map(worker -> (ToWorker.Load) worker.first).toList();
        assertThat(loads).map(ToWorker.Load::device).containsExactly(first, second);
        assertThat(loads).map(ToWorker.Load::numWorkers).containsOnly(4);
        assertThat(loads).map(ToWorker.Load::place).containsExactly(0, 1);
    }

    @Test
    void scalingDownLetsABusyWorkerFinish() {
        fake.prepare(2, 2).ready(1);
        fake.last().ready(1);
        submit(1, 2, 3);
        scale(1, 1);
        fake.pass(1000);
        fake.workers.get(0).end(1);
        fake.pass(1000);
        fake.last().end(2);
        assertThat(fake.workers).map(worker -> worker.isGone).containsExactly(true, false);
        assertThat(fake.last().sent).containsExactly("Submit 2", "Submit 3");
        assertThat(fake.heard).containsExactly("1 ended", "2 ended");
    }

    @Test
    void scalingUpThatFailsLeavesTheOldLimits() {
        fake.prepare(1, 1).ready(1);
        Future<Void> scaled = scale(2, 2);
        fake.last().onFrame.accept(new FromWorker.LoadFailed("Full", FromWorker.Cause.MEMORY));
        fake.last().exit();
        fake.pass(10_000);
        assertThat(((LoadException) scaled.cause()).kind()).isEqualTo(FromWorker.Cause.MEMORY);
        assertThat(fake.workers).hasSize(2);
        assertThat(model.state()).isEqualTo(Model.State.READY);
    }

    @Test
    void aWorkerWhoseStepsStopIsReplaced() {
        fake.prepare(1, 1).ready(1);
        submit(1);
        for (int steps : new int[] {1, 2, 3, 3}) {
            assertThat(fake.heard).isEmpty();
            fake.workers.get(0).onFrame.accept(new FromWorker.Heartbeat(steps, 0, 0, 0, 0, 0, 0, 0, 0));
            fake.pass(FakeHost.PREDICT_SECONDS * 600);
        }
        assertThat(fake.heard).containsExactly("1 TIMED_OUT");
        assertThat(fake.workers).hasSize(2);
    }

    @Test
    void aLoadThatTakesTooLongFailsTheStart() {
        fake.prepare(1, 1);
        fake.pass(FakeHost.LOAD_SECONDS * 1000 + 500);
        assertThat(started.cause()).hasMessageContaining("option.model_loading_timeout");
    }

    @Test
    void aDeadWorkersJobsFailAndTheQueueWaitsForItsReplacement() {
        fake.prepare(1, 1).ready(1);
        submit(1, 2);
        fake.last().exit();
        assertThat(fake.heard).containsExactly("1 WORKER_LOST");
        assertThat(model.state()).isEqualTo(Model.State.RECOVERING);
        fake.last().ready(1);
        assertThat(fake.last().sent).containsExactly("Submit 2");
        assertThat(model.state()).isEqualTo(Model.State.READY);
        assertThat(totals.numRestarts).isEqualTo(1);
    }

    @Test
    void crashesAreCountedOverWorkersAndForgottenAfterAnHour() {
        fake.prepare(1, 1).ready(1);
        for (int crash = 0; crash < 2 * FakeHost.RETRY_THRESHOLD; crash++) {
            fake.pass(crash == FakeHost.RETRY_THRESHOLD ? 3_601_000 : 1000);
            fake.last().exit();
            fake.pass(2000);
            fake.last().ready(1);
        }
        assertThat(model.state()).isEqualTo(Model.State.READY);
        fake.last().exit();
        assertThat(model.state()).isEqualTo(Model.State.FAILED);
    }

    @Test
    void replacementsThatNeverLoadBackOffAndThenFailTheModel() {
        fake.prepare(1, 1).ready(1);
        fake.last().exit();
        submit(1);
        for (int attempt = 1; attempt <= 3; attempt++) {
            fake.last().exit();
            fake.pass(attempt * 1000 - 200);
            assertThat(fake.workers).hasSize(1 + attempt);
            fake.pass(400);
        }
        submit(2);
        assertThat(fake.heard).containsExactly("1 MODEL_UNAVAILABLE", "2 MODEL_UNAVAILABLE");
        assertThat(model.state()).isEqualTo(Model.State.FAILED);
    }

    @Test
    void aWorkerIsRetriedForAsLongAsAnotherServes() {
        fake.prepare(2, 2).ready(1);
        fake.last().ready(1);
        for (int attempt = 0; attempt < 6; attempt++) {
            fake.last().exit();
            fake.pass(10_000);
        }
        fake.last().ready(1);
        assertThat(model.state()).isEqualTo(Model.State.READY);
    }

    @Test
    void aFailedFirstLoadFailsTheStartWithTheWorkersMessage() {
        fake.prepare(1, 1).onFrame.accept(new FromWorker.LoadFailed("No tokenizer", FromWorker.Cause.OTHER));
        fake.last().exit();
        fake.pass(10_000);
        assertThat(started.cause()).hasMessage("No tokenizer");
        assertThat(fake.workers).hasSize(1);
    }

    private Future<Void> scale(int min, int max) {
        return model.scale(Map.of(model.groups().get(0), new WorkerGroup.Limits(min, max)));
    }

    private void submit(long... ids) {
        LongStream.of(ids).forEach(id -> fake.submit(model, id));
    }
}
