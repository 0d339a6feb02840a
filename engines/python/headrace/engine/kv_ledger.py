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
        found = self._longest_match(sequence)
        num_shared = sum(map(self.pool.is_used, found))
        if self._num_blocks_for(sequence) - num_shared + num_spare_blocks > self.pool.num_free_blocks:
            return False
        for block_id in found:  # Before any is taken, which could evict one of these.
            self.pool.share(block_id)
        sequence.block_ids, sequence.num_published_blocks = found, len(found)
        sequence.num_computed_tokens = len(found) * self._block_size
        return self.grow(sequence)

    def num_uncached_tokens(self, sequence: Sequence) -> int:
        """What a waiting sequence would have to compute, if it were admitted now."""
        return len(sequence.token_ids) - len(self._longest_match(sequence)) * self._block_size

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
            for number in range(sequence.num_published_blocks, sequence.num_computed_tokens // self._block_size):
                self.pool.publish(sequence.block_ids[number], self._key(sequence, number))
                sequence.num_published_blocks += 1

    def release(self, sequence: Sequence) -> None:
        for block_id in reversed(sequence.block_ids):  # A tail is of use to fewer prompts, so it is evicted first.
            self.pool.release(block_id)
        sequence.block_ids, sequence.num_published_blocks, sequence.num_computed_tokens = [], 0, 0

    def _num_blocks_for(self, sequence: Sequence, num_draft_tokens: int = 0) -> int:
        return -(-(len(sequence.token_ids) + num_draft_tokens) // self._block_size)

    def _longest_match(self, sequence: Sequence) -> list[int]:
        found: list[int] = []
        for number in range(sequence.first_logit_position // self._block_size):
            if (block_id := self.pool.find(self._key(sequence, number))) is None:
                break
            found.append(block_id)
        return found

    def _key(self, sequence: Sequence, number: int) -> bytes:
        """Of the sequence's block with that number. The caller has asked for the earlier ones."""
        keys = sequence.block_keys
        if number == len(keys):
            tokens = array("i", sequence.token_ids[number * self._block_size : (number + 1) * self._block_size])
            keys.append(hashlib.sha256((keys[-1] if keys else sequence.root_key) + tokens.tobytes()).digest())
        return keys[number]
