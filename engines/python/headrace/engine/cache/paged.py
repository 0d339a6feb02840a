"""The cache groups that hold keys and values: of every token, or of those in a sliding window."""

from dataclasses import dataclass

from headrace.contracts.cache import PoolSize
from headrace.engine.cache.block_pool import BlockPool
from headrace.engine.sequence import Sequence


@dataclass(slots=True)
class _BlockTable:
    block_ids: list[int]  # By position. The first `num_freed` mean nothing, and no kernel reads them.
    num_freed: int
    num_published: int


class PagedGroup:
    """With a `window`, a sequence holds only the blocks in it, and those of its next `max_step_tokens` tokens."""

    def __init__(self, size: PoolSize, block_size: int, window: int = 0, max_step_tokens: int = 0) -> None:
        self.pool = BlockPool(size)
        self._block_size, self._window, self._max_step_tokens = block_size, window, max_step_tokens
        self._tables: dict[Sequence, _BlockTable] = {}

    def find_prefix(self, sequence: Sequence, end: int, first: int = 0) -> list[int]:
        """The sequence's cached blocks from number `first` on, as far as there is no gap."""
        found: list[int] = []
        for number in range(first, end):
            if (block_id := self.pool.find(sequence.block_key(number, self._block_size))) is None:
                break
            found.append(block_id)
        return found

    def find(self, sequence: Sequence, num_blocks: int) -> list[int] | None:
        """What it needs to resume after that many blocks. None if some of that is not cached."""
        first = self.first_needed(num_blocks)
        found = self.find_prefix(sequence, num_blocks, first)
        return found if first + len(found) == num_blocks else None

    def admit(self, sequence: Sequence, num_blocks: int, found: list[int]) -> None:
        for block_id in found:
            self.pool.share(block_id)
        num_freed = num_blocks - len(found)
        self._tables[sequence] = _BlockTable([0] * num_freed + found, num_freed, num_blocks)

    @property
    def num_sequences(self) -> int:
        return len(self._tables)

    def holds(self, sequence: Sequence) -> bool:
        return sequence in self._tables

    def block_ids(self, sequence: Sequence) -> list[int]:
        return self._tables[sequence].block_ids

    def num_missing(self, sequence: Sequence, num_draft_tokens: int) -> int:
        end = len(sequence.token_ids) + num_draft_tokens
        end = min(end, sequence.num_computed_tokens + self._max_step_tokens) if self._window else end
        return max(0, -(-end // self._block_size) - len(self.block_ids(sequence)))

    def grow(self, sequence: Sequence, count: int) -> None:
        self._tables[sequence].block_ids += [self.pool.take() for _ in range(count)]

    def publish(self, sequence: Sequence) -> None:
        """Lets other sequences find the blocks that this one has filled."""
        table = self._tables[sequence]
        for number in range(table.num_published, sequence.num_computed_tokens // self._block_size):
            self.pool.publish(table.block_ids[number], sequence.block_key(number, self._block_size))
            table.num_published += 1

    def slide(self, sequence: Sequence) -> None:
        """Frees the blocks behind the window. Only those that a resume point needs stay in the prefix cache."""
        table = self._tables[sequence]
        for number in range(table.num_freed, self.first_needed(sequence.num_computed_tokens // self._block_size)):
            self.pool.release(table.block_ids[number])
            if not any(self.first_needed(point) <= number < point for point in sequence.resume_points):
                self.pool.evict(sequence.block_key(number, self._block_size), table.block_ids[number])
            table.num_freed += 1

    def release(self, sequence: Sequence) -> None:
        table = self._tables.pop(sequence)
        for block_id in reversed(table.block_ids[table.num_freed :]):  # Fewer prompts share a tail, so it goes first.
            self.pool.release(block_id)

    def first_needed(self, num_blocks: int) -> int:
        """The first block that the token after that many blocks attends to."""
        return max(0, num_blocks + (1 - self._window) // self._block_size) if self._window else 0
