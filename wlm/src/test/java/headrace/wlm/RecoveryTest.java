package headrace.wlm;

import static java.util.stream.Collectors.joining;
import static org.assertj.core.api.Assertions.assertThat;

import headrace.wlm.frames.FromWorker;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.List;
import java.util.Random;
import java.util.Set;
import java.util.stream.IntStream;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.MethodSource;

class RecoveryTest {
    private static final int NUM_CHUNKS = 5;
    private static final int NUM_JOBS = 60;

    private final FakeHost fake = new FakeHost();
    private final Model model = new Model(FakeHost.source("tiny", null), fake.host, new Totals());

    @Test
    void afterTwoCrashesJobsRunAloneAndOnlyTheCauseFails() {
        start(1);
        List.of(1, 2, 3).forEach(id -> fake.submit(model, id));
        crash();
        assertThat(fake.last().sent).containsExactly("Submit 1", "Submit 2", "Submit 3");
        crash();
        fake.submit(model, 4);
        fake.last().end(1);
        assertThat(fake.last().sent).containsExactly("Submit 1", "Submit 2");
        crash();
        fake.last().end(3);
        assertThat(fake.last().sent).containsExactly("Submit 3", "Submit 4");
        assertThat(fake.heard).containsExactly("1 ended", "2 WORKER_LOST", "3 ended");
        assertThat(model.state()).as("three crashes count as one").isEqualTo(Model.State.READY);
    }

    @Test
    void aJobThatGetsOnBetweenCrashesIsNotTheirCause() {
        fake.retryThreshold = 10;
        start(1);
        fake.submit(model, 1);
        for (int crash = 1; crash < 6; crash++) {
            IntStream.range(0, 40).forEach(number -> fake.last().bodyPart(1, number));
            crash();
            assertThat(fake.last().held).containsEntry(1L, 40 * crash);
        }
    }

    @Test
    void aClearedJobRunsOnBesideTheNextSuspectAndThenBesideNewJobs() {
        start(1);
        List.of(1, 2).forEach(id -> fake.submit(model, id));
        crash();
        crash();
        fake.submit(model, 3);
        for (int id = 1; id <= 2; id++) {
            assertThat(fake.last().sent).hasSize(id);
            for (int number = 0; number < 32; number++) {
                fake.last().bodyPart(id, number);
            }
        }
        assertThat(fake.last().sent).containsExactly("Submit 1", "Submit 2", "Submit 3");
    }

    @Test
    void aModelThatEveryJobCrashesFails() {
        start(1);
        List.of(1, 2, 3).forEach(id -> fake.submit(model, id));
        for (int count = 0; count < 4; count++) {
            crash();
        }
        fake.last().exit();
        assertThat(model.state()).isEqualTo(Model.State.FAILED);
    }

    @Test
    void aCancelledJobIsNotTakenUp() {
        start(1);
        model.cancel(fake.submit(model, 1));
        crash();
        assertThat(fake.last().sent).isEmpty();
    }

    @Test
    void restartsBackOff() {
        fake.retryThreshold = 10;
        start(1);
        for (int seconds : new int[] {0, 1, 2, 4}) {
            FakeHost.Process dead = fake.last();
            dead.exit();
            fake.pass(Math.max(0, 1000 * seconds - 100));
            assertThat(fake.last() == dead).isEqualTo(seconds > 0);
            fake.pass(200);
            fake.last().readyToGenerate(3);
        }
    }

    @Test
    void aWorkerWithoutAHeartbeatIsUnhealthyAndThenReplacedEvenIfIdle() {
        start(1);
        fake.pass(6000);
        fake.submit(model, 1);
        assertThat(model.hasWorker()).isFalse();
        assertThat(fake.last().sent).isEmpty();
        fake.pass(1000 * FakeHost.PREDICT_SECONDS);
        fake.last().readyToGenerate(3);
        assertThat(fake.workers).hasSize(2);
        assertThat(fake.last().sent).containsExactly("Submit 1");
    }

    static IntStream seeds() {
        return IntStream.range(0, 40);
    }

    @ParameterizedTest
    @MethodSource("seeds")
    void withWorkersThatDieAtAnyFrameEachJobEndsOnceWithEachBodyPartOnce(int seed) {
        Random random = new Random(seed);
        fake.retryThreshold = 100_000;
        start(1 + seed % 3);
        List<Job> jobs = new ArrayList<>();
        Set<Long> cancelled = new HashSet<>();
        Set<FakeHost.Process> loaded = new HashSet<>(fake.workers);
        for (int turn = 0; jobs.size() < NUM_JOBS || isBusy(); turn++) {
            assertThat(turn).as("nothing starves").isLessThan(200_000);
            if (jobs.size() < NUM_JOBS && model.numQueued() < 3 && random.nextInt(4) == 0) {
                jobs.add(fake.submit(model, jobs.size(), random.nextInt(3)));
            } else if (!jobs.isEmpty() && random.nextInt(400) == 0) {
                Job job = jobs.get(jobs.size() - 1);
                cancelled.add(job.id());
                model.cancel(job);
            }
            fake.pass(100);
            for (FakeHost.Process worker : fake.workers.stream().filter(process -> !process.isGone).toList()) {
                if (loaded.add(worker)) {
                    worker.readyToGenerate(3);
                }
                advance(worker, random);
            }
        }
        String whole = IntStream.range(0, NUM_CHUNKS).mapToObj(number -> number + " ").collect(joining());
        for (Job job : jobs) {
            List<String> fates = fake.heard.stream().filter(line -> line.startsWith(job.id() + " ")).toList();
            assertThat(fates).hasSizeBetween(cancelled.contains(job.id()) ? 0 : 1, 1);
            assertThat(whole).startsWith(fake.bodies.getOrDefault(job.id(), ""));
            if (!cancelled.contains(job.id()) && !isPoison(job.id()) && job.numCrashes() < 3) {
                assertThat(fates.get(0) + fake.bodies.get(job.id())).isEqualTo(job.id() + " ended" + whole);
            }
        }
        assertThat(model.canAnswer()).isTrue();
    }

    private static boolean isPoison(long id) {
        return id % 20 == 7;
    }

    private boolean isBusy() {
        return model.numQueued() > 0 || model.workers().anyMatch(worker -> worker.numJobs() > 0);
    }

    /** The worker sends one frame, or dies. */
    private static void advance(FakeHost.Process worker, Random random) {
        List<Long> ids = List.copyOf(worker.held.keySet());
        long id = ids.isEmpty() ? -1 : ids.get(random.nextInt(ids.size()));
        if (random.nextInt(150) == 0 || (isPoison(id) && worker.held.get(id) == 2)) {
            worker.exit();
        } else if (id < 0) {
            worker.onFrame.accept(new FromWorker.Heartbeat(0, 0, 0, 0, 0, 0, 0, 0, 0));
        } else if (worker.held.get(id) == NUM_CHUNKS || worker.sent.contains("Cancel " + id)) {
            worker.end(id);
        } else {
            worker.bodyPart(id, worker.held.merge(id, 1, Integer::sum) - 1);
        }
    }

    private void start(int numWorkers) {
        model.start(1);
        fake.prepare(numWorkers, numWorkers);
        IntStream.range(0, numWorkers).forEach(number -> fake.last().readyToGenerate(3));
    }

    private void crash() {
        FakeHost.Process dead = fake.last();
        dead.exit();
        while (fake.last() == dead) {
            assertThat(model.canAnswer()).isTrue();
            fake.pass(100);
        }
        fake.last().readyToGenerate(3);
    }
}
