"""Plans each step within one token budget."""

from bisect import insort
from collections import Counter, deque
from collections.abc import Callable, Collection
from math import inf

from headrace.contracts.runner import Capabilities, Chunk
from headrace.engine.cache.cache import Cache
from headrace.engine.sequence import Sequence

Plan = list[tuple[Sequence, Chunk]]

_FREE_ROWS = 8


class Scheduler:
    """By priority and then by age, except that a request with many choices cannot keep its equals out of the batch.

    A priority counts only among the requests of one API key. Each key's best is level with every other key's.
    When blocks run out the last sequence in that order gives way, to be computed again later.
    """

    def __init__(self, capabilities: Capabilities) -> None:
        self.cache = Cache(capabilities)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # In that order.
        self.num_preemptions = 0
        self._capabilities = capabilities

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if self.cache.holds(sequence) else self.waiting).remove(sequence)
        self.cache.release(sequence)

    def plan(self) -> Plan:
        """The chunks to run next. All but drafts count as computed from now on, so the caller must run them."""
        self.cache.begin_step(self.running)
        self._rank()
        self._make_room()
        decoding = [sequence for sequence in self.running if sequence.is_decoding]
        if self._capabilities.mixes_prompts_with_decoding:
            prompts = self._plan_prompts(self._capabilities.max_step_tokens - len(decoding))
        elif prompts := self._plan_prompts(self._capabilities.max_step_tokens):
            return prompts
        limit = 0 if prompts else self._draft_limit(len(decoding))
        return prompts + [self._advance(sequence, 1, self._draft(sequence, limit)) for sequence in decoding]

    def confirm(self, sequence: Sequence) -> None:
        """Its newest token is the draft that has just run, so that one is computed."""
        self.cache.confirm(sequence, 1)

    def _rank(self) -> None:
        sequences, best = [*self.running, *self.waiting], dict[str, int]()
        for request in (sequence.request for sequence in sequences):
            best[request.key_name] = min(request.priority, best.get(request.key_name, request.priority))
        for sequence in sequences:
            sequence.rank = sequence.request.priority - best[sequence.request.key_name]
        self.running.sort(key=_priority)

    def _draft_limit(self, num_sequences: int) -> int:
        """Rows are nearly free only while a step waits for memory, so all sequences share one stream's allowance."""
        most = self._capabilities.max_draft_tokens
        num_rows = min(max(most + 1, _FREE_ROWS), self._capabilities.max_step_tokens)
        return min(most, num_rows // max(1, num_sequences) - 1)

    def _draft(self, sequence: Sequence, limit: int) -> list[int]:
        limit = min(limit, sequence.max_tokens - sequence.num_output_tokens - 1)
        draft = sequence.proposer.propose(sequence.token_ids, limit) if limit > 0 else []
        return draft if draft and self.cache.grow(sequence, len(draft)) else []

    def _make_room(self) -> None:
        if self.waiting and len(self.running) == self._capabilities.max_sequences:
            seats = self._seats()
            greediest = max(reversed(self.running), key=lambda each: seats[each.request.id])
            newcomer = min(self.waiting, key=self._admission_order())
            is_due = not seats[newcomer.request.id] and _priority(newcomer) <= _priority(greediest)
            if is_due and seats[greediest.request.id] > 1:
                self._preempt(greediest)
        for sequence in self.running:  # Only the end of the list is removed, so the iteration stays sound.
            while not self.cache.grow(sequence):
                self._preempt(newest := self.running[-1])
                if newest is sequence:
                    return

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.waiting.appendleft(sequence)
        self.num_preemptions += 1

    def _seats(self) -> Counter[int]:
        return Counter(sequence.request.id for sequence in self.running)

    def _admission_order(self) -> Callable[[Sequence], tuple[int, int, int]]:
        seats, keys_seats = self._seats(), Counter(sequence.request.key_name for sequence in self.running)
        return lambda sequence: (_priority(sequence), keys_seats[sequence.request.key_name], seats[sequence.request.id])

    def _plan_prompts(self, budget: int) -> Plan:
        """Short prompts pass long ones. Those that are passed keep a quarter of the budget, and each gets a token."""
        plan: Plan = []
        reading = [sequence for sequence in self.running if not sequence.is_decoding]
        reading.sort(key=lambda each: (_priority(each), each.num_pending_tokens))
        splits, quarter, is_cut = self._capabilities.splits_prompts, budget // 4, False
        while budget > 0:
            is_kept = reading and budget <= max(len(reading), quarter)
            sequence = (None if is_cut or is_kept else self._admit(reading)) or (reading.pop(0) if reading else None)
            if not sequence:
                break
            length = sequence.num_pending_tokens
            if splits:
                kept = max(len(reading), min(quarter, sum(each.num_pending_tokens for each in reading)))
                length = min(length, max(1, budget - kept))
                is_cut |= length < sequence.num_pending_tokens
            elif plan and length > budget:
                break
            plan.append(self._advance(sequence, length))
            budget -= length
        return plan

    def _admit(self, reading: list[Sequence]) -> Sequence | None:
        """One about as long as a prompt that is being read waits, since it may soon find its start in the cache."""
        if len(self.running) == self._capabilities.max_sequences:
            return None
        least = min(((_priority(each), each.num_pending_tokens / 2) for each in reading), default=(inf, inf))
        in_order = sorted(self.waiting, key=self._admission_order())
        passing = (each for each in in_order if (_priority(each), self.cache.num_uncached_tokens(each)) < least)
        if not (sequence := next(passing, None)):
            return None
        # A block is left for the running sequences to grow into, or the newcomer would be preempted at once.
        grows = self.running and self._capabilities.block_size < self._capabilities.max_model_len
        if not self.cache.admit(sequence, num_spare_blocks=1 if grows else 0):
            return None
        self.waiting.remove(sequence)
        # After a preemption it finds the blocks that it has computed itself, which saved nothing.
        sequence.num_cached_tokens = min(sequence.num_cached_tokens, sequence.num_computed_tokens)
        insort(self.running, sequence, key=_priority)
        return sequence

    def _advance(self, sequence: Sequence, length: int, draft: Collection[int] = ()) -> tuple[Sequence, Chunk]:
        start, end = sequence.num_computed_tokens, sequence.num_computed_tokens + length
        num_logits = max(0, end - max(start, sequence.first_logit_position)) + len(draft)
        token_ids, places = [*sequence.token_ids[start:end], *draft], self.cache.advance(sequence, length, len(draft))
        source, adapter = sequence.source, sequence.adapter
        return sequence, Chunk(token_ids, start, num_logits=num_logits, source=source, adapter=adapter, **places)


def _priority(sequence: Sequence) -> int:
    return sequence.rank
