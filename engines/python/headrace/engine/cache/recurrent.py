"""The cache group that holds recurrent state. Each of its blocks is the whole state of one sequence at one position.

A state cannot be rewound, so whatever may be gone back to is saved as it passes: a snapshot for the prefix cache, or
the state after each draft token. Nothing is ever copied. The kernel reads one block and may write to another, so a
snapshot is just a state that its sequence has stopped writing to.
"""

from dataclasses import dataclass, field

from headrace.contracts.cache import PoolSize
from headrace.engine.cache.block_pool import BlockPool
from headrace.engine.sequence import Sequence


@dataclass(slots=True)
class _States:
    current: int | None  # After the tokens that were computed before this step. None at the start.
    is_snapshot: bool  # Then `current` must not be written to.
    reserved: list[int] = field(default_factory=list)
    saved: dict[int, int] = field(default_factory=dict)  # By position: what this step writes.
    snapshots: set[int] = field(default_factory=set)  # Those of `saved` that have been published.
    latest: tuple[bytes, int] | None = None  # The snapshot that follows the answer as it grows.


class RecurrentGroup:
    """A running sequence never lacks a block: snapshots and drafts take only those that are free."""

    def __init__(self, size: PoolSize, block_size: int, takes_snapshots: bool) -> None:
        self.pool = BlockPool(size)
        self._block_size, self._takes_snapshots = block_size, takes_snapshots
        self._states: dict[Sequence, _States] = {}
        self._unwritten: set[int] = set()  # Snapshots that the step being planned will write.

    def find(self, sequence: Sequence, num_blocks: int) -> list[int] | None:
        state_id = self.pool.find(sequence.block_key(num_blocks - 1, self._block_size))
        return None if state_id is None else [state_id]

    def is_ready(self, found: list[int]) -> bool:
        """Unlike keys and values, a state cannot be read in the step that writes it."""
        return self._unwritten.isdisjoint(found)

    def admit(self, sequence: Sequence, num_blocks: int, found: list[int]) -> None:
        for state_id in found:
            self.pool.share(state_id)
        self._states[sequence] = _States(found[0] if found else None, is_snapshot=bool(found))

    def num_missing(self, sequence: Sequence, num_draft_tokens: int) -> int:
        states = self._states[sequence]
        return max(0, (states.current is None or states.is_snapshot) + num_draft_tokens - len(states.reserved))

    def grow(self, sequence: Sequence, count: int) -> None:
        self._states[sequence].reserved += [self.pool.take() for _ in range(count)]

    def plan(self, sequence: Sequence, length: int, num_draft_tokens: int) -> tuple[int, list[tuple[int, int]]]:
        """The `state_id` and the `saved_states` of its next chunk."""
        states, start = self._states[sequence], sequence.num_computed_tokens
        for point in sequence.resume_points if self._takes_snapshots else ():
            is_due = start < point * self._block_size < start + length and not self.find(sequence, point)
            if is_due and self.pool.num_free_blocks:
                states.saved[point * self._block_size] = self.pool.take()
        own = states.reserved.pop() if states.current is None or states.is_snapshot else states.current
        states.saved[start + length] = own
        states.saved |= {start + length + 1 + number: states.reserved.pop() for number in range(num_draft_tokens)}
        return states.current or 0, [*states.saved.items()]

    def publish(self, sequence: Sequence) -> None:
        """Makes snapshots of the saved states that lie at resume points, or at a block's end within the answer."""
        states, end = self._states[sequence], sequence.num_computed_tokens
        for position, state_id in states.saved.items():
            point, is_inside_block = divmod(position, self._block_size)
            if is_inside_block or position > end or state_id in states.snapshots or self.find(sequence, point):
                continue
            key, is_in_answer = sequence.block_key(point - 1, self._block_size), position > len(sequence.prompt)
            if not (point in sequence.resume_points or is_in_answer):
                continue
            if is_in_answer and states.latest:
                self.pool.evict(*states.latest)
            if position == end and not states.reserved:  # The sequence needs another block to go on in.
                if not self.pool.num_free_blocks:
                    continue
                self.grow(sequence, 1)
            self.pool.publish(state_id, key)
            states.snapshots.add(state_id)
            self._unwritten.add(state_id)
            states.latest = None if point in sequence.resume_points else (key, state_id)

    def commit(self) -> None:
        """After a step. Each sequence goes on from the state after its last accepted token."""
        self._unwritten.clear()
        for sequence, states in self._states.items():
            if states.saved:
                current = states.saved[sequence.num_computed_tokens]
                self._release_states(states, but=current)
                states.current, states.is_snapshot = current, current in states.snapshots
                states.saved, states.snapshots = {}, set()

    def release(self, sequence: Sequence) -> None:
        self._release_states(states := self._states.pop(sequence), but=None)
        for state_id in states.reserved:
            self.pool.release(state_id)

    def _release_states(self, states: _States, but: int | None) -> None:
        for state_id in dict.fromkeys([states.current, *states.saved.values()]):
            if state_id is not None and state_id != but:
                self.pool.release(state_id)
