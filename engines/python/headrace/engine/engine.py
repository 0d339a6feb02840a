"""The step loop: schedule, run, record."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any, NamedTuple

from headrace.contracts.errors import HeadraceError
from headrace.contracts.events import Event, Finish, PrefillDone, RequestFailed, ScoredToken, TokenSampled
from headrace.contracts.request import Request
from headrace.contracts.runner import Chunk, GrowsCaches, Runner
from headrace.engine.sampling.rules import Sampler, SampleRow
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
    num_draft_tokens: int
    num_accepted_tokens: int


class Engine:
    """Not thread-safe. An exception from `step` means that the engine is dead."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.sampler = _sampler_for(runner)
        self._scheduler = Scheduler(runner.capabilities)
        self._live: dict[int, dict[int, Sequence]] = {}  # By request, then by choice.
        self._num_steps = self._num_draft_tokens = self._num_accepted_tokens = 0
        self.last_batch: set[int] = set()  # The ids of the requests in the last step.

    @property
    def is_idle(self) -> bool:
        return not self._live

    def load(self) -> EngineLoad:
        scheduler, pool = self._scheduler, self._scheduler.cache.full.pool
        queues = len(scheduler.running), len(scheduler.waiting)
        blocks = pool.num_used_blocks, pool.num_blocks
        drafts = self._num_draft_tokens, self._num_accepted_tokens
        return EngineLoad(self._num_steps, *queues, *blocks, scheduler.num_preemptions, *drafts)

    def add(self, request: Request, outputs: Mapping[int, list[int]] | None = None, ended: Container[int] = ()) -> None:
        """The caller guarantees known token ids, and that each prompt with its answer fits the context.

        For a resumed request, `outputs` has each prefilled choice's generated tokens, and `ended` the finished choices.
        """
        self._live[request.id] = {n: Sequence(request, n) for n in range(request.num_choices) if n not in ended}
        for choice, sequence in self._live[request.id].items():
            if outputs and choice in outputs:
                sequence.is_prefilled = True
                for token_id in outputs[choice]:
                    sequence.append(token_id)
            self._scheduler.add(sequence)

    def retire(self, request_id: int, choice: int | None = None) -> None:
        """Removes a request's sequences, or one choice's, from the scheduler and the KV cache. Safe to repeat."""
        sequences = self._live.get(request_id, {})
        for number in list(sequences) if choice is None else {choice} & sequences.keys():
            self._scheduler.remove(sequences.pop(number))
        if not sequences:
            self._live.pop(request_id, None)
        if self.is_idle and isinstance(self._runner, GrowsCaches):
            self._runner.free_caches()

    def step(self) -> list[Event]:
        plan = self._scheduler.plan()
        self.last_batch = {sequence.request.id for sequence, _ in plan}
        if not plan:
            return []
        # Adjacent rows of one adapter share a LoRA matmul. The sort is stable: chunks that share blocks stay in order.
        plan.sort(key=lambda entry: entry[0].adapter.key if entry[0].adapter else b"")
        rows = iter([row for sequence, chunk in plan for row in _rows(sequence, chunk)])
        events: list[Event] = []
        for logits in self._runner.run([chunk for _, chunk in plan]):
            first = 0
            for are_drafts, run in groupby(islice(rows, len(logits)), key=lambda row: isinstance(row, _Draft)):
                part: list[Any] = list(run)
                part_logits, first = logits[first : first + len(part)], first + len(part)
                events += self._verify(part_logits, part) if are_drafts else self._pick(part_logits, part)
        self._num_steps += 1
        return events

    def _pick(self, logits: Any, rows: list[SampleRow]) -> Iterator[Event]:
        for row, outcome in zip(rows, self.sampler.pick(logits, rows), strict=True):
            if row.sequence.request.id in self._live:
                yield from self._record(row, outcome)

    def _verify(self, logits: Any, drafts: list["_Draft"]) -> Iterator[Event]:
        """Accepts a draft token only if the sampler picked the same token, so speculation never changes the output."""
        self._num_draft_tokens += len(drafts)
        for row, (sequence, position, token_id, is_first) in enumerate(drafts):
            is_live = sequence.choice in self._live.get(sequence.request.id, ())
            is_hit = is_live and sequence.num_computed_tokens == position and sequence.token_ids[position] == token_id
            if is_first:
                sequence.proposer.learn(is_hit)
            if is_hit:
                self._num_accepted_tokens += 1
                self._scheduler.confirm(sequence)
                yield from self._pick(logits[row : row + 1], [SampleRow(sequence, None)])

    def _record(self, row: SampleRow, outcome: ScoredToken | HeadraceError) -> Iterator[Event]:
        sequence, request, finish = row.sequence, row.sequence.request, None
        if row.known_id is None and not sequence.is_prefilled:
            sequence.is_prefilled = True
            finish = None if sequence.max_tokens else Finish.LENGTH
            scores = tuple(sequence.prompt_scores)
            yield PrefillDone(request.id, sequence.choice, sequence.num_cached_tokens, scores, finish)
        if finish:
            self.retire(request.id, sequence.choice)
        elif isinstance(outcome, HeadraceError):
            self.retire(request.id)
            yield RequestFailed(request.id, str(outcome), getattr(outcome, "field", None))
        elif row.known_id is None:
            if finish := sequence.append(outcome.id):
                self.retire(request.id, sequence.choice)
            yield TokenSampled(request.id, sequence.choice, outcome, finish)
        else:
            sequence.prompt_scores.append(outcome)


class _Draft(NamedTuple):
    sequence: Sequence
    position: int
    token_id: int
    is_first: bool


def _rows(sequence: Sequence, chunk: Chunk) -> Iterator[SampleRow | _Draft]:
    """Says what each row of the chunk's logits is for: sampling, scoring a prompt token, or verifying a draft."""
    known = sequence.token_ids
    for position in range(chunk.end - chunk.num_logits, chunk.end):
        if position < len(known):
            yield SampleRow(sequence, known[position + 1] if position + 1 < len(known) else None)
        else:
            yield _Draft(sequence, position, chunk.token_ids[position - chunk.start], position == len(known))


def _sampler_for(runner: Runner) -> Sampler:
    """Imports late, because the CPU sampler needs Numba and the GPU sampler needs PyTorch."""
    if device := runner.capabilities.logits_device:
        from headrace.engine.sampling.gpu import GpuSampler

        return GpuSampler(runner.vocab_size, device)
    from headrace.engine.sampling.cpu import ThreadedSampler

    return ThreadedSampler(runner.vocab_size, runner.capabilities.num_idle_threads)
