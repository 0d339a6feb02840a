"""One rank's part of a model."""

from dataclasses import dataclass

from headrace.backends.native.architecture import Architecture

_ROUND = 32  # A GPU multiplies other sizes slowly, and int4 weights come in such runs.


@dataclass(frozen=True, slots=True)
class Shard:
    """Which outputs of the first products of each block it has, and so which inputs of the last."""

    rank: int
    num_ranks: int
    queries: slice
    keys: slice  # And values.
    inner: slice
    expert: slice  # As `inner`, of each expert.
    vocabulary: slice


def shard_of(shape: Architecture, rank: int = 0, num_ranks: int = 1) -> Shard:
    """For any number of ranks up to the query heads'. Where they outnumber the key heads, several share one."""
    num_kv, group = shape.num_kv_heads, shape.num_query_heads // shape.num_kv_heads
    if num_ranks <= num_kv:
        keys = _part(num_kv, rank, num_ranks)
        queries = _scaled(keys, group)
    else:
        head = rank * num_kv // num_ranks
        peers = [each for each in range(num_ranks) if each * num_kv // num_ranks == head]
        own = _part(group, peers.index(rank), len(peers))
        keys, queries = slice(head, head + 1), slice(head * group + own.start, head * group + own.stop)
    sizes = shape.intermediate_size, shape.experts.size if shape.experts else 0, shape.vocab_size
    others = (_part(size, rank, num_ranks, _ROUND) for size in sizes)
    return Shard(rank, num_ranks, _scaled(queries, shape.head_size), _scaled(keys, shape.head_size), *others)


def _part(size: int, number: int, count: int, multiple: int = 1) -> slice:
    multiple = multiple if size >= count * multiple else 1
    first, end = (size * each // count // multiple * multiple for each in (number, number + 1))
    return slice(first, size if number == count - 1 else end)


def _scaled(part: slice, factor: int) -> slice:
    return slice(part.start * factor, part.stop * factor)
