"""The sizes of a model's cache groups.

Layers of one kind form a group, with its own block pool. The full group keeps the KV cache of every
token, and the window group only that of a sliding window. A block of the recurrent group is one sequence's state.
"""

from typing import NamedTuple

FULL, WINDOW, RECURRENT = range(3)


class Footprint(NamedTuple):
    """Cache bytes, summed over each group's layers. A group that the model lacks takes 0."""

    full_token_bytes: int
    window_token_bytes: int = 0
    window: int = 0  # The sliding window, in tokens.
    state_bytes: int = 0

    def sequence_bytes(self, num_tokens: int) -> int:
        window_bytes = min(num_tokens, self.window) * self.window_token_bytes
        return num_tokens * self.full_token_bytes + window_bytes + self.state_bytes


class PoolSize(NamedTuple):
    num_blocks: int = 0
    max_idle_blocks: int = 0  # With this many idle cached blocks, the pool evicts before it touches new memory.


class CacheSize(NamedTuple):
    """What a cache takes of the main memory. The full group's blocks take none until they are first used."""

    block_bytes: int = 0
    least_blocks: int = 0  # For one sequence of the longest length, or as many as the settings ask for.
    other_bytes: int = 0  # The window and recurrent groups.

    def bytes_with(self, num_blocks: int) -> int:
        return self.other_bytes + num_blocks * self.block_bytes
