"""The sizes of a model's cache groups.

Layers of one kind form a group, with a pool of blocks of its own. The full group keeps the keys and values of every
token, and the window group only those in a sliding window. A block of the recurrent group is one sequence's state.
"""

from typing import NamedTuple


class Footprint(NamedTuple):
    """Over all of a group's layers. A group that the model lacks takes 0."""

    full_token_bytes: int
    window_token_bytes: int = 0
    window: int = 0  # In tokens.
    state_bytes: int = 0

    def sequence_bytes(self, num_tokens: int) -> int:
        window_bytes = min(num_tokens, self.window) * self.window_token_bytes
        return num_tokens * self.full_token_bytes + window_bytes + self.state_bytes


class PoolSize(NamedTuple):
    num_blocks: int = 0
    max_idle_blocks: int = 0  # No more memory is touched while this many blocks hold only old prefixes.
