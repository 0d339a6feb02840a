"""Divides one memory budget among a model's cache groups. Each list has an entry for each: full, window, recurrent."""

import operator
from bisect import bisect_right
from dataclasses import dataclass

from headrace.contracts.cache import Footprint

_NUM_CACHED_SEQUENCES = 8  # Beside the running ones, the window and recurrent groups have room for this many.
_STATES_SHARE = 1 / 3  # Of a budget that is too small for everything.


@dataclass(frozen=True, slots=True)
class CacheGroups:
    footprint: Footprint
    block_size: int
    max_step_tokens: int
    max_sequences: int
    max_model_len: int
    most_tokens: int  # That the full group may hold.

    @property
    def block_bytes(self) -> list[int]:
        full, window, _, state = self.footprint
        return [full * self.block_size, window * self.block_size, state]

    def bytes_for(self, length: int, batch_budget: int = 0) -> int:
        """For one sequence of that length, and for what `batch_budget` sets aside for a batch."""
        counts = map(max, self._for_one(length), self._for_batch(batch_budget))
        return sum(map(operator.mul, counts, self.block_bytes))

    def longest_context(self, budget: int, keeps_batch: bool) -> int:
        """With `keeps_batch` the context gives way, so that a long one does not leave room for only one sequence."""
        lengths = range(1, min(self.max_model_len, self._num_blocks(self.most_tokens) * self.block_size) + 1)
        return bisect_right(lengths, budget, key=lambda length: self.bytes_for(length, budget * keeps_batch))

    def divide(self, budget: int, length: int) -> list[int]:
        """Numbers of blocks: first for one sequence of that length, then for a batch, then as many as are of use."""
        counts, left = self._for_one(length), budget - self.bytes_for(length)
        for targets in (self._for_batch(budget), self._most()):
            for group, (target, size) in enumerate(zip(targets, self.block_bytes, strict=True)):
                extra = max(0, min(target - counts[group], left // size if size else target))
                counts[group], left = counts[group] + extra, left - extra * size
        return counts

    def _for_one(self, length: int) -> list[int]:
        """A recurrent model needs two states: the sequence's own, and a snapshot to resume from."""
        window = self.footprint.window
        in_window = self._num_blocks(window) + self._num_blocks(self.max_step_tokens) + 1 if window else 0
        return [
            self._num_blocks(length),
            min(self._num_blocks(length), in_window),
            2 * (self.footprint.state_bytes > 0),
        ]

    def _for_batch(self, budget: int) -> list[int]:
        """Short sequences need as many window blocks as full ones, so each gets the share of its layers."""
        (full_bytes, window_bytes, state_bytes), (_, most_window, most_states) = self.block_bytes, self._most()
        num_states = min(most_states, int(budget * _STATES_SHARE) // max(1, state_bytes))
        num_window = min(most_window, (budget - num_states * state_bytes) // max(1, full_bytes + window_bytes))
        return [0, num_window, num_states]

    def _most(self) -> list[int]:
        (_, in_window, num_states), full = self._for_one(self.max_model_len), self._num_blocks(self.most_tokens)
        num_sequences = self.max_sequences + _NUM_CACHED_SEQUENCES
        return [full, min(full, num_sequences * in_window), num_sequences * num_states]

    def _num_blocks(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)
