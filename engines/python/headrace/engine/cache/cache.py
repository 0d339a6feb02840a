"""Keeps a sequence's blocks in step across the model's cache groups."""

from collections.abc import Iterable
from typing import Any

from headrace.contracts.cache import RECURRENT, WINDOW, PoolSize
from headrace.contracts.runner import Capabilities
from headrace.engine.cache.block_pool import BlockPool
from headrace.engine.cache.paged import PagedGroup
from headrace.engine.cache.recurrent import RecurrentGroup
from headrace.engine.sequence import Sequence

_TEMPLATE_TOKENS = 16  # On the next turn a chat template may rewrite this many of a prompt's last tokens.


class Cache:
    """A prefix hit is the longest that every group can resume from.

    The full group can resume after any block. The others keep what that takes only at the end of an answer and at a
    sequence's `resume_points`: near the end of its prompt, and where it leaves the tokens of an earlier one.
    There is always a full group, even with no layers, since its blocks are what shows that place.
    A backend with fixed slots has only that group, with one unshared block for each slot.
    """

    def __init__(self, capabilities: Capabilities) -> None:
        self._block_size = size = capabilities.block_size
        self._shares_blocks = capabilities.shares_blocks
        self._size, self._most_blocks = capabilities.cache_size, capabilities.num_blocks
        self.full = PagedGroup(PoolSize(capabilities.num_blocks, capabilities.max_idle_blocks), size)
        self._window = self._recurrent = None
        if capabilities.window:
            self._window = PagedGroup(
                capabilities.window_blocks, size, capabilities.window, capabilities.max_step_tokens
            )
        if capabilities.states.num_blocks:
            self._recurrent = RecurrentGroup(capabilities.states, size, capabilities.shares_blocks)
        self.groups = [group for group in (self.full, self._window, self._recurrent) if group]

    @property
    def least_bytes(self) -> int:
        """What it cannot give up to other models."""
        return self._size.bytes_with(self._least_blocks)

    def limit(self, num_bytes: int) -> int:
        """Keeps the cache from growing past that size. Returns the most that it may now take."""
        block_bytes, _, other_bytes = self._size
        allowed = (num_bytes - other_bytes) // block_bytes if block_bytes else self._most_blocks
        self.full.pool.num_blocks = min(self._most_blocks, max(self._least_blocks, allowed))
        return self._size.bytes_with(self.full.pool.num_blocks)

    @property
    def _least_blocks(self) -> int:
        return max(self._size.least_blocks, self.full.pool.num_touched)

    def begin_step(self, running: Iterable[Sequence]) -> None:
        """Frees what the last step has left behind."""
        if self._window:
            for sequence in running:
                self._window.slide(sequence)
        if self._recurrent:
            self._recurrent.commit()

    def admit(self, sequence: Sequence, num_spare_blocks: int) -> bool:
        """Gives a sequence its blocks, cached ones first. False, with nothing taken, if it has to wait."""
        num_matched, num_hit, found = self._match(sequence)
        if self._recurrent and not self._recurrent.is_ready(found[-1]):
            return False
        for group, block_ids in zip(self.groups, found, strict=True):
            group.admit(sequence, num_hit, block_ids)
        sequence.num_computed_tokens = num_hit * self._block_size
        near_end = (len(sequence.prompt) - _TEMPLATE_TOKENS) // self._block_size
        sequence.resume_points = sorted({num_hit, near_end, num_matched if num_matched > num_hit + 1 else 0})
        if not (is_admitted := self.grow(sequence, num_spare_blocks=num_spare_blocks)):
            self.release(sequence)
        return is_admitted

    def num_uncached_tokens(self, sequence: Sequence) -> int:
        """What a waiting sequence would have to compute, if it were admitted now."""
        return len(sequence.token_ids) - self._match(sequence)[1] * self._block_size

    def grow(self, sequence: Sequence, num_draft_tokens: int = 0, num_spare_blocks: int = 0) -> bool:
        """Adds the blocks that the sequence's next chunk needs. If too few are free, changes nothing."""
        missing = [group.num_missing(sequence, num_draft_tokens) for group in self.groups]
        for group, count in zip(self.groups, missing, strict=True):
            if count + (0 if group is self._recurrent else num_spare_blocks) > group.pool.num_free_blocks:
                return False
        for group, count in zip(self.groups, missing, strict=True):
            group.grow(sequence, count)
        return True

    def advance(self, sequence: Sequence, length: int, num_draft_tokens: int) -> dict[str, Any]:
        """Counts that many more tokens as computed. Returns the fields of their Chunk that say where its cache is."""
        places: dict[str, Any] = {"block_ids": self.full.block_ids(sequence)}
        if self._window:
            places["window_block_ids"] = self._window.block_ids(sequence)
        if self._recurrent:
            places["state_id"], places["saved_states"] = self._recurrent.plan(sequence, length, num_draft_tokens)
        self.confirm(sequence, length)
        return places

    def confirm(self, sequence: Sequence, num_tokens: int) -> None:
        """Publishes them at once, so that the other samples of a prompt can share its blocks within the same step."""
        sequence.num_computed_tokens += num_tokens
        for group in self.groups if self._shares_blocks else ():
            group.publish(sequence)

    @property
    def num_sequences(self) -> int:
        return self.full.num_sequences

    def holds(self, sequence: Sequence) -> bool:
        return self.full.holds(sequence)

    def release(self, sequence: Sequence) -> None:
        for group in self.groups if self.holds(sequence) else ():
            group.release(sequence)
        sequence.num_computed_tokens = 0

    def pieces(self, sequence: Sequence, num_blocks: int) -> list[tuple[int, bytes]]:
        """The keys that resuming after that many blocks takes beside the full group's, each with its group's kind."""
        numbers = range(self._window.first_needed(num_blocks), num_blocks) if self._window else ()
        pieces = [(WINDOW, number) for number in numbers] + [(RECURRENT, num_blocks - 1)] * bool(self._recurrent)
        return [(kind, sequence.block_key(number, self._block_size)) for kind, number in pieces]

    def pool(self, kind: int) -> BlockPool:
        group = (self.full, self._window, self._recurrent)[kind]
        assert group
        return group.pool

    def _match(self, sequence: Sequence) -> tuple[int, int, list[list[int]]]:
        """How many of its blocks the full group has; after how many all can resume; and each one's blocks for that."""
        full = self.full.find_prefix(sequence, sequence.first_logit_position // self._block_size)
        for num_hit in range(len(full), 0, -1):
            states = self._recurrent.find(sequence, num_hit) if self._recurrent else []
            windows = self._window.find(sequence, num_hit) if self._window and states is not None else []
            if states is not None and windows is not None:
                found = {self.full: full[:num_hit], self._window: windows, self._recurrent: states}
                return len(full), num_hit, [found[group] for group in self.groups]
        return len(full), 0, [[] for _ in self.groups]
