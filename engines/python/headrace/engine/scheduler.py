"""Plans each step within one token budget."""

from bisect import insort
from collections import Counter, deque

from headrace.contracts.runner import Capabilities, Chunk
from headrace.engine.kv_ledger import KvLedger
from headrace.engine.sequence import Sequence

Plan = list[tuple[Sequence, Chunk]]


class Scheduler:
    """By priority and then by age, except that a request with many choices cannot keep its equals out of the batch.

    When blocks run out the last sequence in that order gives way, to be computed again later.
    """

    def __init__(self, capabilities: Capabilities) -> None:
        self.ledger = KvLedger(capabilities)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # In that order.
        self.num_preemptions = 0
        self._capabilities = capabilities

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence.block_ids else self.waiting).remove(sequence)
        self.ledger.release(sequence)

    def plan(self) -> Plan:
        """The chunks to run next. They count as computed from now on, so the caller must run them."""
        self._make_room()
        decoding = [sequence for sequence in self.running if sequence.is_decoding]
        if self._capabilities.mixes_prompts_with_decoding:
            prompts = self._plan_prompts(self._capabilities.max_step_tokens - len(decoding))
        elif prompts := self._plan_prompts(self._capabilities.max_step_tokens):
            return prompts
        return prompts + [self._advance(sequence, 1) for sequence in decoding]

    def _make_room(self) -> None:
        if self.waiting and len(self.running) == self._capabilities.max_sequences:
            seats = self._seats()
            greediest = max(reversed(self.running), key=lambda each: seats[each.request.id])
            newcomer = self._next_waiting()
            is_due = not seats[newcomer.request.id] and _priority(newcomer) <= _priority(greediest)
            if is_due and seats[greediest.request.id] > 1:
                self._preempt(greediest)
        for sequence in self.running:  # Only the end of the list is removed, so the iteration stays sound.
            while not self.ledger.grow(sequence):
                self._preempt(newest := self.running[-1])
                if newest is sequence:
                    return

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.waiting.appendleft(sequence)
        self.num_preemptions += 1

    def _seats(self) -> Counter[int]:
        return Counter(sequence.request.id for sequence in self.running)

    def _next_waiting(self) -> Sequence:
        seats = self._seats()
        return min(self.waiting, key=lambda each: (_priority(each), seats[each.request.id]))

    def _plan_prompts(self, budget: int) -> Plan:
        plan: Plan = []
        reading = deque(sequence for sequence in self.running if not sequence.is_decoding)
        while budget > 0 and (self._admit(reading) or reading):
            sequence = reading.popleft()
            length = sequence.num_pending_tokens
            if self._capabilities.splits_prompts:
                length = min(length, budget)
            elif plan and length > budget:
                break
            plan.append(self._advance(sequence, length))
            budget -= length
        return plan

    def _admit(self, reading: deque[Sequence]) -> bool:
        if not self.waiting or len(self.running) == self._capabilities.max_sequences:
            return False
        sequence = self._next_waiting()
        if reading and _priority(reading[0]) <= _priority(sequence):
            return False
        # A block is left for the running sequences to grow into, or the newcomer would be preempted at once.
        grows = self.running and self._capabilities.block_size < self._capabilities.max_model_len
        if not self.ledger.admit(sequence, num_spare_blocks=1 if grows else 0):
            return False
        self.waiting.remove(sequence)
        sequence.num_cached_tokens = sequence.num_computed_tokens
        insort(self.running, sequence, key=_priority)
        reading.appendleft(sequence)
        return True

    def _advance(self, sequence: Sequence, length: int) -> tuple[Sequence, Chunk]:
        start, end = sequence.num_computed_tokens, sequence.num_computed_tokens + length
        num_logits = max(0, end - max(start, sequence.first_logit_position))
        sequence.num_computed_tokens = end
        self.ledger.publish(sequence)  # Now, so that the other samples of a prompt share it within this very step.
        token_ids = sequence.token_ids[start:end]
        return sequence, Chunk(token_ids, start, sequence.block_ids, num_logits, sequence.source, sequence.adapter)


def _priority(sequence: Sequence) -> int:
    return sequence.request.priority
