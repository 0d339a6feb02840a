"""Lends out KV cache blocks by reference count."""

from collections import Counter, OrderedDict

from headrace.contracts.cache import PoolSize


class BlockPool:
    """A block may be given a key, under which it can be found again until it is reused."""

    def __init__(self, size: PoolSize) -> None:
        self.num_blocks, self._max_idle_blocks = size
        self._num_references: dict[int, int] = {}
        self._blank: list[int] = []  # Used before, and taken first, so that memory is touched only as needed.
        self.num_touched = 0
        self._idle: OrderedDict[int, None] = OrderedDict()  # Free but findable, oldest first.
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self.num_uses: Counter[int] = Counter()  # While a block's count stays the same, so do its published contents.

    @property
    def num_used_blocks(self) -> int:
        return len(self._num_references)

    @property
    def num_free_blocks(self) -> int:
        return self.num_blocks - self.num_used_blocks

    def take(self) -> int:
        """The caller has checked that a block is free."""
        if self._blank:
            block_id = self._blank.pop()
        elif self.num_touched < self.num_blocks and len(self._idle) <= self._max_idle_blocks:
            block_id = self.num_touched
            self.num_touched += 1
        else:
            block_id, _ = self._idle.popitem(last=False)
            del self._by_key[self._keys.pop(block_id)]
        self._num_references[block_id] = 1
        self.num_uses[block_id] += 1
        return block_id

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def evict(self, key: bytes, block_id: int) -> None:
        """Drops it from the prefix cache, if it still has that key and nobody uses it."""
        if block_id in self._idle and self._keys[block_id] == key:
            del self._idle[block_id], self._keys[block_id], self._by_key[key]
            self._blank.append(block_id)

    def share(self, block_id: int) -> None:
        self._idle.pop(block_id, None)
        self._num_references[block_id] = self._num_references.get(block_id, 0) + 1

    def publish(self, block_id: int, key: bytes) -> None:
        """It takes the place of an idle block with that key, which would otherwise be evicted from under it."""
        if key in self._by_key:
            self.evict(key, self._by_key[key])
        if self._by_key.setdefault(key, block_id) == block_id:
            self._keys[block_id] = key

    def release(self, block_id: int) -> None:
        self._num_references[block_id] -= 1
        if not self._num_references[block_id]:
            del self._num_references[block_id]
            if block_id in self._keys:
                self._idle[block_id] = None
            else:
                self._blank.append(block_id)
