"""The step loop: schedule, run, record."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from headrace.contracts.errors import HeadraceError
from headrace.contracts.events import Event, Finish, PromptRead, RequestFailed, TokenSampled
from headrace.contracts.request import Request
from headrace.contracts.runner import Logits, Runner
from headrace.engine.sampler import Sampler
from headrace.engine.scheduler import Scheduler
from headrace.engine.sequence import Sequence


@dataclass(frozen=True, slots=True)
class EngineLoad:
    num_steps: int
    num_running: int
    num_waiting: int
    num_used_blocks: int
    num_blocks: int
    num_preemptions: int


class Engine:
    """For one thread. An exception from `step` means that the engine is dead."""

    def __init__(self, runner: Runner, sampler: Sampler) -> None:
        self._runner = runner
        self._sampler = sampler
        self._scheduler = Scheduler(runner.capabilities)
        self._live: dict[int, dict[int, Sequence]] = {}  # By request, then by choice.
        self._num_steps = 0

    @property
    def is_idle(self) -> bool:
        return not self._live

    def load(self) -> EngineLoad:
        scheduler, pool = self._scheduler, self._scheduler.ledger.pool
        queues = len(scheduler.running), len(scheduler.waiting)
        return EngineLoad(self._num_steps, *queues, pool.num_used_blocks, pool.num_blocks, scheduler.num_preemptions)

    def add(self, request: Request) -> None:
        """The caller guarantees known token ids, and that each prompt with its answer fits the context."""
        self._live[request.id] = {choice: Sequence(request, choice) for choice in range(request.num_choices)}
        for sequence in self._live[request.id].values():
            self._scheduler.add(sequence)

    def retire(self, request_id: int, choice: int | None = None) -> None:
        """Frees what a request, or one choice of it, holds. Does nothing if it has ended."""
        sequences = self._live.get(request_id, {})
        for number in list(sequences) if choice is None else {choice} & sequences.keys():
            self._scheduler.remove(sequences.pop(number))
        if not sequences:
            self._live.pop(request_id, None)

    def step(self) -> list[Event]:
        plan = self._scheduler.plan()
        if not plan:
            return []
        # One adapter's rows share its weights if they are together. Chunks that share blocks keep their order.
        plan.sort(key=lambda each: each[0].adapter.key if each[0].adapter else b"")
        rows = chain.from_iterable(self._runner.run([chunk for _, chunk in plan]))
        wanted = [sequence for sequence, chunk in plan for _ in range(chunk.num_logits)]
        events: list[Event] = []
        for sequence, logits in zip(wanted, rows, strict=True):
            if sequence.request.id in self._live:
                events += self._record(sequence, logits)
        self._num_steps += 1
        return events

    def _record(self, sequence: Sequence, logits: Logits) -> Iterator[Event]:
        request, finish = sequence.request, None
        try:
            if (position := sequence.first_logit_position + 1) < len(sequence.token_ids):
                score = self._sampler.score(logits, sequence.token_ids[position], request.num_alternatives or 0)
                sequence.prompt_scores.append(score)
                return
            if not sequence.num_output_tokens:
                finish = None if sequence.max_tokens else Finish.LENGTH
                scores = tuple(sequence.prompt_scores)
                yield PromptRead(request.id, sequence.choice, sequence.num_cached_tokens, scores, finish)
            if not finish:
                token = self._sampler.sample(logits, sequence)
                finish = sequence.append(token.id)
                yield TokenSampled(request.id, sequence.choice, token, finish)
        except HeadraceError as error:
            self.retire(request.id)
            yield RequestFailed(request.id, str(error), getattr(error, "field", None))
        if finish:
            self.retire(request.id, sequence.choice)
