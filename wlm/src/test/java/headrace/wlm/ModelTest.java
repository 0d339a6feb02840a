package headrace.wlm;

import static org.assertj.core.api.Assertions.assertThat;

import headrace.wlm.frames.FromWorker;
import headrace.wlm.frames.LoadPlan;
import headrace.wlm.frames.ToWorker;
import headrace.wlm.settings.Setting;
import headrace.wlm.settings.Settings;
import io.vertx.core.Future;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.function.Consumer;
import org.junit.jupiter.api.Test;

class ModelTest {
    private final List<FakeWorker> workers = new ArrayList<>();
    private final List<Duration> delays = new ArrayList<>();
    private final List<String> heard = new ArrayList<>();
    private Model model;
    private Future<Void> started;

    @Test
    void aWorkerGetsNoMoreThanItsCapacityAndTheSurplusIsRefused() {
        start(1).ready(1);
        for (int id = 1; id <= 4; id++) {
            submit(id);
        }
        assertThat(heard).containsExactly("4 QUEUE_FULL");
        assertThat(last().sent).containsExactly("Submit 1");
        last().end(1);
        assertThat(last().sent).containsExactly("Submit 1", "Submit 2");
    }

    @Test
    void aJobCancelledInTheQueueNeverRuns() {
        start(1).ready(1);
        submit(1);
        model.cancel(submit(2));
        submit(3);
        last().end(1);
        assertThat(last().sent).containsExactly("Submit 1", "Submit 3");
    }

    @Test
    void aCancelledJobHoldsItsPlaceUntilItsEndAndThenCannotBeCancelled() {
        start(1).ready(1);
        Job job = submit(1);
        model.cancel(job);
        submit(2);
        assertThat(last().sent).containsExactly("Submit 1", "Cancel 1");
        last().end(1);
        model.cancel(job);
        assertThat(last().sent).containsExactly("Submit 1", "Cancel 1", "Submit 2");
    }

    @Test
    void theLeastBusyWorkerIsChosen() {
        start(2).ready(4);
        assertThat(model.state()).isEqualTo(Model.State.LOADING);
        workers.get(1).ready(4);
        submit(1);
        submit(2);
        last().end(2);
        submit(3);
        assertThat(last().sent).containsExactly("Submit 2", "Submit 3");
    }

    @Test
    void aDeadWorkersJobsFailAndTheQueueWaitsForItsReplacement() {
        start(1).ready(1);
        submit(1);
        submit(2);
        last().exit();
        assertThat(heard).containsExactly("1 WORKER_LOST");
        assertThat(model.state()).isEqualTo(Model.State.RECOVERING);
        last().ready(1);
        assertThat(last().sent).containsExactly("Submit 2");
        assertThat(model.state()).isEqualTo(Model.State.READY);
        assertThat(model.stats().numRestarts()).isEqualTo(1);
    }

    @Test
    void replacementsThatNeverLoadBackOffAndThenFailTheModel() {
        start(1).ready(1);
        last().exit();
        submit(1);
        for (int attempt = 0; attempt < 3; attempt++) {
            last().exit();
        }
        submit(2);
        assertThat(delays).extracting(Duration::toSeconds).containsExactly(0L, 1L, 2L);
        assertThat(heard).containsExactly("1 MODEL_UNAVAILABLE", "2 MODEL_UNAVAILABLE");
        assertThat(model.state()).isEqualTo(Model.State.FAILED);
    }

    @Test
    void aWorkerIsRetriedForAsLongAsAnotherServes() {
        start(2).ready(1);
        workers.get(1).ready(1);
        for (int attempt = 0; attempt < 6; attempt++) {
            last().exit();
        }
        last().ready(1);
        assertThat(model.state()).isEqualTo(Model.State.READY);
    }

    @Test
    void aFailedFirstLoadFailsTheStartWithTheWorkersMessage() {
        start(1).onFrame.accept(new FromWorker.LoadFailed("No tokenizer"));
        last().exit();
        assertThat(started.cause()).hasMessage("No tokenizer");
        assertThat(delays).isEmpty();
    }

    private FakeWorker start(int numWorkers) {
        Settings settings = new Settings(List.of(
                new Setting("job_queue_size", "2", "test"), new Setting("minWorkers", "" + numWorkers, "test")));
        Launcher launcher = (firstFrame, onFrame, onExit) -> {
            workers.add(new FakeWorker(onFrame, onExit, new ArrayList<>()));
            return last();
        };
        model = new Model(new ModelSource("tiny", Optional.empty(), settings), launcher, (delay, action) -> {
            delays.add(delay);
            action.run();
        });
        started = model.start(1);
        workers.get(0).onFrame.accept(new FromWorker.Prepared(new LoadPlan("/tiny", "native", 1, 1, 0.5)));
        workers.get(0).exit();
        return last();
    }

    private FakeWorker last() {
        return workers.get(workers.size() - 1);
    }

    private Job submit(long id) {
        ToWorker.Submit submit = new ToWorker.Submit(id, "/invocations", Map.of(), Map.of(), new byte[0], 0, "", 0);
        Job job = new Job(submit, new Job.Listener() {
            @Override
            public void onHead(FromWorker.Head head) {}

            @Override
            public void onChunk(byte[] data) {}

            @Override
            public void onEnd() {
                heard.add(id + " ended");
            }

            @Override
            public void onFailure(Job.Failure failure) {
                heard.add(id + " " + failure);
            }
        });
        model.submit(job);
        return job;
    }

    private record FakeWorker(Consumer<FromWorker> onFrame, Consumer<String> onExit, List<String> sent)
            implements Launcher.Link {
        void ready(int capacity) {
            onFrame.accept(new FromWorker.Ready(capacity, 128));
        }

        void end(long id) {
            onFrame.accept(new FromWorker.End(id, 0, 0, 0));
        }

        void exit() {
            onExit.accept("exited");
        }

        @Override
        public void send(ToWorker frame) {
            sent.add(frame instanceof ToWorker.Submit submit
                    ? "Submit " + submit.requestId()
                    : "Cancel " + ((ToWorker.Cancel) frame).requestId());
        }

        @Override
        public Future<Void> kill() {
            return Future.succeededFuture();
        }
    }
}
