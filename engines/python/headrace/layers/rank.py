"""Divides a layer among the ranks of tensor parallelism."""

from typing import NamedTuple

_ROUND = 32  # A GPU multiplies other sizes slowly, and int4 weights come in groups of this many.


class Rank(NamedTuple):
    """Ranks only ever sum their results, so their shares may differ in size."""

    number: int = 0
    world_size: int = 1

    def share(self, size: int, multiple: int = _ROUND) -> range:
        multiple = multiple if size >= self.world_size * multiple else 1
        first, end = (size * n // self.world_size // multiple * multiple for n in (self.number, self.number + 1))
        return range(first, size if self.number == self.world_size - 1 else end)

    def heads(self, num_heads: int, num_kv_heads: int) -> tuple[range, range]:
        """Its query heads and their KV heads. Where the ranks outnumber the KV heads, several hold the same one."""
        group_size = num_heads // num_kv_heads
        if self.world_size <= num_kv_heads:
            kv_heads = self.share(num_kv_heads, 1)
            return range(kv_heads.start * group_size, kv_heads.stop * group_size), kv_heads
        kv_head = self.number * num_kv_heads // self.world_size
        peers = [n for n in range(self.world_size) if n * num_kv_heads // self.world_size == kv_head]
        own, first = Rank(peers.index(self.number), len(peers)).share(group_size, 1), kv_head * group_size
        return range(first + own.start, first + own.stop), range(kv_head, kv_head + 1)


ONLY_RANK = Rank()
