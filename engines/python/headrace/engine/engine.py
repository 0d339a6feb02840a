"""The step loop: schedule, run, record."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from headrace.contracts.cache import CacheSize
from headrace.contracts.errors import HeadraceError
from headrace.contracts.events import Event, Finish, PrefillDone, RequestFailed, ScoredToken, TokenSampled
from headrace.contracts.request import Request
from headrace.contracts.runner import Chunk, GrowsCaches, Runner
from headrace.engine.cache.disk import BlockFiles, DiskCache
from headrace.engine.sampling.rules import Sampler, SampleRow
from headrace.engine.scheduler import Scheduler
from headrace.engine.sequence import Sequence
from headrace.engine.speculation.draft_model import DraftModel, DraftProposer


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
    cache_bytes: int


class Engine:
    """Not thread-safe. An exception from `step` means that the engine is dead."""

    def __init__(self, runner: Runner, draft: DraftModel | None = None, files: BlockFiles | None = None) -> None:
        self._runner = runner
        self.sampler = _sampler_for(runner)
        proposer = DraftProposer(draft, self.sampler, runner.vocab_size) if draft else None
        self._scheduler = Scheduler(runner.capabilities, proposer)
        draft_size = draft.runner.capabilities.cache_size if draft else CacheSize()
        self._draft_cache_bytes = draft_size.bytes_with(draft_size.least_blocks)
        self._disk = files and DiskCache(files, runner, self._scheduler.cache)
        self._live: dict[int, dict[int, Sequence]] = {}  # By request, then by choice.
        self._num_steps = self._num_draft_tokens = self._num_accepted_tokens = 0
        self.last_batch: set[int] = set()  # The ids of the requests in the last step.

    @property
    def is_idle(self) -> bool:
        return not self._live

    def load(self) -> EngineLoad:
        scheduler, pool = self._scheduler, self._scheduler.cache.full.pool
        queues = len(scheduler.running), len(scheduler.waiting) + (self._disk.num_restoring if self._disk else 0)
        blocks = pool.num_used_blocks, pool.num_blocks
        drafts = self._num_draft_tokens, self._num_accepted_tokens
        cache_bytes = scheduler.cache.least_bytes + self._draft_cache_bytes
        return EngineLoad(self._num_steps, *queues, *blocks, scheduler.num_preemptions, *drafts, cache_bytes)

    def limit_cache(self, num_bytes: int) -> int:
        """Returns the most that the KV cache may now take."""
        return self._scheduler.cache.limit(num_bytes - self._draft_cache_bytes)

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
        if not (self._disk and self._disk.begin_restoring(request.id, self._live[request.id].values())):
            self._schedule(request.id)

    def retire(self, request_id: int, choice: int | None = None) -> None:
        """Removes a request's sequences, or one choice's, from the scheduler and the KV cache. Safe to repeat."""
        sequences = self._live.get(request_id, {})
        if self._disk and self._disk.end_restoring(request_id):
            self._schedule(request_id)
        for number in list(sequences) if choice is None else {choice} & sequences.keys():
            if self._disk:
                self._disk.save(sequences[number])
            self._scheduler.remove(sequences.pop(number))
        if not sequences:
            self._live.pop(request_id, None)
        if self.is_idle and isinstance(self._runner, GrowsCaches):
            self._runner.free_caches()

    def close(self) -> None:
        """Call it before another engine uses the runner."""
        if self._disk:
            self._disk.close()

    def step(self) -> list[Event]:
        has_work = bool(self._scheduler.running or self._scheduler.waiting)
        for request_id in self._disk.restore(may_wait=not has_work) if self._disk else ():
            self._schedule(request_id)
        plan = self._scheduler.plan()
        self.last_batch = {sequence.request.id for sequence, _ in plan}
        if not plan:
            self._num_steps += bool(self._disk and self._disk.num_restoring)  # Reading is progress too.
            return []
        # Adjacent rows of one adapter share a LoRA matmul. The sort is stable: chunks that share blocks stay in order.
        plan.sort(key=lambda entry: entry[0].adapter.key if entry[0].adapter else b"")
        num_drafted = {sequence: chunk.end - sequence.num_computed_tokens for sequence, chunk in plan}
        rows = iter([row for sequence, chunk in plan for row in _rows(sequence, chunk)])
        events: list[Event] = []
        for logits in self._runner.run([chunk for _, chunk in plan]):
            own = [*islice(rows, len(logits))]
            outcomes = [*self.sampler.pick(logits, [row.as_sampled for row in own])]
            for number, (row, outcome) in enumerate(zip(own, outcomes, strict=True)):
                events += self._take(row, outcome, logits[number : number + 1])
        for sequence, chunk in plan:
            self._after_step(sequence, chunk, num_drafted[sequence])
        self._num_steps += 1
        return events

    def _schedule(self, request_id: int) -> None:
        for sequence in self._live[request_id].values():
            self._scheduler.add(sequence)

    def _is_live(self, sequence: Sequence) -> bool:
        return sequence.choice in self._live.get(sequence.request.id, ())

    def _take(self, row: "_Row", outcome: ScoredToken | HeadraceError, logits: Any) -> Iterator[Event]:
        """Accepts a draft token only if the sampler picked the same token, so a draft never decides the output."""
        sequence = row.sequence
        if not self._is_live(sequence):
            return
        if row.as_sampled.sequence is not sequence:
            position, token_id = len(drafted := row.as_sampled.sequence.token_ids) - 1, drafted[-1]
            if sequence.num_computed_tokens != position or sequence.token_ids[position] != token_id:
                return
            self._num_accepted_tokens += 1
            self._scheduler.confirm(sequence)
            if sequence.grammar:  # Its mask is known only now.
                (outcome,) = self.sampler.pick(logits, [SampleRow(sequence, None)])
        yield from self._record(SampleRow(sequence, row.as_sampled.known_id), outcome)

    def _after_step(self, sequence: Sequence, chunk: Chunk, num_drafted: int) -> None:
        self._num_draft_tokens += num_drafted
        if num_drafted and self._is_live(sequence):
            self._scheduler.proposer.learn(
                sequence, num_drafted, num_drafted - chunk.end + sequence.num_computed_tokens
            )
        if self._disk and chunk.start < len(sequence.prompt) <= chunk.end:
            self._disk.save(sequence)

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


class _Row(NamedTuple):
    sequence: Sequence
    as_sampled: SampleRow  # For a draft token's row, the sequence as it would be if the draft were accepted that far.


def _rows(sequence: Sequence, chunk: Chunk) -> Iterator[_Row]:
    """Says what each row of the chunk's logits is for: sampling, scoring a prompt token, or verifying a draft."""
    known = sequence.token_ids
    for position in range(chunk.end - chunk.num_logits, chunk.end):
        draft = [*chunk.token_ids[len(known) - chunk.start : position + 1 - chunk.start]]
        known_id = known[position + 1] if position + 1 < len(known) else None
        yield _Row(sequence, SampleRow(sequence.after(draft) if draft else sequence, known_id))


def _sampler_for(runner: Runner) -> Sampler:
    """Imports late, because the CPU sampler needs Numba and the GPU sampler needs PyTorch."""
    if device := runner.capabilities.logits_device:
        from headrace.engine.sampling.gpu import GpuSampler

        return GpuSampler(runner.vocab_size, device)
    from headrace.engine.sampling.cpu import ThreadedSampler

    return ThreadedSampler(runner.vocab_size, runner.capabilities.num_idle_threads)
