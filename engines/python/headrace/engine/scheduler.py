"""Plans each step within one token budget."""

from bisect import insort
from collections import Counter, deque
from collections.abc import Callable, Collection
from math import inf

from headrace.contracts.runner import Capabilities, Chunk
from headrace.engine.cache.cache import Cache
from headrace.engine.images import bidirectional_spans, chunk_fields
from headrace.engine.sequence import Sequence
from headrace.engine.speculation import Proposer
from headrace.engine.speculation.ngram import NgramProposer

Plan = list[tuple[Sequence, Chunk]]

_MEMORY_BOUND_ROWS = 8  # Up to this many rows, a decode step costs little more than one row does.


class Scheduler:
    """Orders by priority, then by age, but a request with many choices cannot starve requests of equal priority.

    A priority counts only among the requests of one API key. The top priorities of all keys rank equally.
    When blocks run out, the last sequence in that order is preempted, and recomputed later.
    """

    def __init__(self, capabilities: Capabilities, proposer: Proposer | None = None) -> None:
        self.proposer = proposer or NgramProposer()
        self.cache = Cache(capabilities)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # By priority, then by age.
        self.num_preemptions = 0
        self._capabilities = capabilities

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if self.cache.holds(sequence) else self.waiting).remove(sequence)
        self.cache.release(sequence)
        self.proposer.forget(sequence)

    def plan(self) -> Plan:
        """The next step's chunks. Except for draft tokens they now count as computed, so the caller must run them."""
        self.cache.begin_step(self.running)
        self._rank()
        self._make_room()
        decoding = [sequence for sequence in self.running if sequence.is_decoding]
        if self._capabilities.mixes_prefill_with_decode:
            prefills = self._plan_prefill(self._capabilities.max_step_tokens - len(decoding))
        elif prefills := self._plan_prefill(self._capabilities.max_step_tokens):
            return prefills
        drafts = {} if prefills else self._drafts(decoding)
        return prefills + [self._advance(sequence, 1, drafts.get(sequence, ())) for sequence in decoding]

    def confirm(self, sequence: Sequence) -> None:
        """Accepts a draft token: the sequence's newest token has already run, so it counts as computed."""
        self.cache.confirm(sequence, 1)

    def _rank(self) -> None:
        sequences, best = [*self.running, *self.waiting], dict[str, int]()
        for request in (sequence.request for sequence in sequences):
            best[request.key_name] = min(request.priority, best.get(request.key_name, request.priority))
        for sequence in sequences:
            sequence.rank = sequence.request.priority - best[sequence.request.key_name]
        self.running.sort(key=_priority)

    def _draft_limit(self, num_sequences: int) -> int:
        """Verifying drafts is cheap only while decoding is memory-bound, so the whole batch shares one row budget."""
        most = self._capabilities.max_draft_tokens
        num_rows = min(max(most + 1, _MEMORY_BOUND_ROWS), self._capabilities.max_step_tokens)
        return min(most, num_rows // max(1, num_sequences) - 1)

    def _drafts(self, decoding: list[Sequence]) -> dict[Sequence, list[int]]:
        most = self._draft_limit(len(decoding))
        limits = {
            own: limit for own in decoding if (limit := min(most, own.max_tokens - own.num_output_tokens - 1)) > 0
        }
        drafts = self.proposer.propose(limits) if limits else {}
        return {
            sequence: draft for sequence, draft in drafts.items() if draft and self.cache.grow(sequence, len(draft))
        }

    def _make_room(self) -> None:
        if self.waiting and len(self.running) == self._capabilities.max_sequences:
            num_running = self._num_running_by_request()
            victim = max(reversed(self.running), key=lambda sequence: num_running[sequence.request.id])
            newcomer = min(self.waiting, key=self._admission_order())
            is_due = not num_running[newcomer.request.id] and _priority(newcomer) <= _priority(victim)
            if is_due and num_running[victim.request.id] > 1:
                self._preempt(victim)
        for sequence in self.running:  # Only the end of the list is removed, so the iteration stays sound.
            while not self.cache.grow(sequence):
                self._preempt(newest := self.running[-1])
                if newest is sequence:
                    return

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.waiting.appendleft(sequence)
        self.num_preemptions += 1

    def _num_running_by_request(self) -> Counter[int]:
        return Counter(sequence.request.id for sequence in self.running)

    def _admission_order(self) -> Callable[[Sequence], tuple[int, int, int]]:
        """By priority, then by how few sequences the API key has running, then by how few the request has."""
        by_id, by_key = self._num_running_by_request(), Counter(sequence.request.key_name for sequence in self.running)
        return lambda sequence: (_priority(sequence), by_key[sequence.request.key_name], by_id[sequence.request.id])

    def _plan_prefill(self, budget: int) -> Plan:
        """Chunked prefill. Short prompts overtake long ones, which keep a quarter of the budget and a token each."""
        plan: Plan = []
        prefilling = [sequence for sequence in self.running if not sequence.is_decoding]
        prefilling.sort(key=lambda sequence: (_priority(sequence), sequence.num_pending_tokens))
        for whole in [*prefilling]:  # What cannot be cut goes first, or it might never find room.
            if (length := self._shortest_chunk(whole)) > 1 and (length <= budget or not plan):
                plan.append(self._advance(whole, length))
                prefilling.remove(whole)
                budget -= length
        quarter, is_chunked = budget // 4, False
        while budget > 0:
            is_reserved = prefilling and budget <= max(len(prefilling), quarter)
            admitted = None if is_chunked or is_reserved else self._admit(prefilling)
            if not (sequence := admitted or (prefilling.pop(0) if prefilling else None)):
                break
            if (shortest := self._shortest_chunk(sequence)) > budget and (plan or self._capabilities.chunks_prefill):
                break
            reserved = max(len(prefilling), min(quarter, sum(other.num_pending_tokens for other in prefilling)))
            length = max(shortest, _length_to_cut_at(sequence, budget - reserved))
            is_chunked |= length < sequence.num_pending_tokens
            plan.append(self._advance(sequence, length))
            budget -= length
        return plan

    def _shortest_chunk(self, sequence: Sequence) -> int:
        if not self._capabilities.chunks_prefill:
            return sequence.num_pending_tokens
        start = sequence.num_computed_tokens
        return next((span.stop - start for span in bidirectional_spans(sequence.images, start, start + 1)), 1)

    def _admit(self, prefilling: list[Sequence]) -> Sequence | None:
        """A prompt about as long as one in prefill waits, since it may soon find its prefix in the cache."""
        if len(self.running) == self._capabilities.max_sequences:
            return None
        least = min(((_priority(other), other.num_pending_tokens / 2) for other in prefilling), default=(inf, inf))
        in_order = sorted(self.waiting, key=self._admission_order())
        overtaking = (seq for seq in in_order if (_priority(seq), self.cache.num_uncached_tokens(seq)) < least)
        if not (sequence := next(overtaking, None)):
            return None
        # A block is left for the running sequences to grow into, or the newcomer would be preempted at once.
        grows = self.running and self._capabilities.block_size < self._capabilities.max_model_len
        if not self.cache.admit(sequence, num_spare_blocks=1 if grows else 0):
            return None
        self.waiting.remove(sequence)
        # A preempted sequence hits blocks that it computed itself, which must not count as cached tokens.
        sequence.num_cached_tokens = min(sequence.num_cached_tokens, sequence.num_computed_tokens)
        insort(self.running, sequence, key=_priority)
        return sequence

    def _advance(self, sequence: Sequence, length: int, draft: Collection[int] = ()) -> tuple[Sequence, Chunk]:
        start, end = sequence.num_computed_tokens, sequence.num_computed_tokens + length
        num_logits = max(0, end - max(start, sequence.first_logit_position)) + len(draft)
        token_ids, places = [*sequence.token_ids[start:end], *draft], self.cache.advance(sequence, length, len(draft))
        places |= chunk_fields(sequence.images, start, end + len(draft)) if sequence.images else {}
        places |= {"source": sequence.source, "adapter": sequence.adapter, "type_ids": sequence.type_ids[start:end]}
        return sequence, Chunk(token_ids, start, num_logits=num_logits, **places)


def _length_to_cut_at(sequence: Sequence, most: int) -> int:
    """The longest next chunk of up to that many tokens that does not end among an image's bidirectional tokens."""
    start = sequence.num_computed_tokens
    end = start + min(most, sequence.num_pending_tokens)
    return next((span.start for span in bidirectional_spans(sequence.images, end, end + 1)), end) - start


def _priority(sequence: Sequence) -> int:
    return sequence.rank
