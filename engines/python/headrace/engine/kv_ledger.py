"""Accounts for which blocks hold each sequence's keys and values."""

import hashlib
from array import array

from headrace.contracts.runner import Capabilities
from headrace.engine.block_pool import BlockPool
from headrace.engine.sequence import Sequence


class KvLedger:
    """Shared blocks with a prefix cache, or fixed slots: a slot is an unshared block as long as the context."""

    def __init__(self, capabilities: Capabilities) -> None:
        self.pool = BlockPool(capabilities.num_blocks, capabilities.max_idle_blocks)
        self._block_size = capabilities.block_size
        self._shares_blocks = capabilities.shares_blocks

    def admit(self, sequence: Sequence, num_spare_blocks: int) -> bool:
        """Gives a sequence blocks for all its tokens, cached ones first. If too few are free, changes nothing."""
        keys, found = self._longest_match(sequence)
        num_shared = sum(map(self.pool.is_used, found))
        if self._num_blocks_for(sequence) - num_shared + num_spare_blocks > self.pool.num_free_blocks:
            return False
        for block_id in found:  # Before any is taken, which could evict one of these.
            self.pool.share(block_id)
        sequence.block_ids, sequence.block_keys = found, keys
        sequence.num_computed_tokens = len(found) * self._block_size
        return self.grow(sequence)

    def grow(self, sequence: Sequence, num_draft_tokens: int = 0) -> bool:
        """Adds blocks for the tokens that a sequence has gained. If too few are free, changes nothing."""
        num_missing = self._num_blocks_for(sequence, num_draft_tokens) - len(sequence.block_ids)
        if num_missing > self.pool.num_free_blocks:
            return False
        sequence.block_ids += [self.pool.take() for _ in range(num_missing)]
        return True

    def publish(self, sequence: Sequence) -> None:
        """Lets other sequences find the blocks that this one has filled."""
        if self._shares_blocks:
            for number in range(len(sequence.block_keys), sequence.num_computed_tokens // self._block_size):
                sequence.block_keys.append(self._next_key(sequence, sequence.block_keys))
                self.pool.publish(sequence.block_ids[number], sequence.block_keys[number])

    def release(self, sequence: Sequence) -> None:
        for block_id in reversed(sequence.block_ids):  # A tail is of use to fewer prompts, so it is evicted first.
            self.pool.release(block_id)
        sequence.block_ids, sequence.block_keys, sequence.num_computed_tokens = [], [], 0

    def _num_blocks_for(self, sequence: Sequence, num_draft_tokens: int = 0) -> int:
        return -(-(len(sequence.token_ids) + num_draft_tokens) // self._block_size)

    def _longest_match(self, sequence: Sequence) -> tuple[list[bytes], list[int]]:
        keys: list[bytes] = []
        found: list[int] = []
        for _ in range(sequence.first_logit_position // self._block_size):
            key = self._next_key(sequence, keys)
            if (block_id := self.pool.find(key)) is None:
                break
            keys.append(key)
            found.append(block_id)
        return keys, found

    def _next_key(self, sequence: Sequence, keys: list[bytes]) -> bytes:
        start = len(keys) * self._block_size
        tokens = array("i", sequence.token_ids[start : start + self._block_size])
        return hashlib.sha256((keys[-1] if keys else sequence.root_key) + tokens.tobytes()).digest()
