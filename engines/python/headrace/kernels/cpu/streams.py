"""Software prefetch of weights, in several interleaved streams.

A stream is a range of memory that is prefetched in order. The hardware prefetcher tracks each page separately, so a
core reads a quarter faster from eight streams than from one. A table of streams is NUM_STREAMS addresses.
"""

from numba import types

from headrace.kernels.cpu import emit
from headrace.kernels.cpu.jit import helper
from headrace.kernels.cpu.memory import as_longs
from headrace.kernels.cpu.vectors import instruction

NUM_STREAMS = 8
LINE_BYTES = 64
TABLE_BYTES = 8 * NUM_STREAMS

prefetch = instruction(types.none, types.int64)(emit.prefetch)


@helper
def split(table: int, first: int, second: int, num_bytes: int) -> int:
    """Splits two ranges of `num_bytes` each into the table's streams. Returns the length of each stream."""
    length = 2 * num_bytes // NUM_STREAMS
    for stream in range(NUM_STREAMS):
        as_longs(table)[stream] = (second if stream % 2 else first) + stream // 2 * length
    return length


@helper
def fetch(table: int, length: int) -> None:
    """Prefetches whole streams at once. It is for a task's first weights, which no earlier matmul could prefetch."""
    for place in range(0, length, LINE_BYTES):
        fetch_line(table, place)


@helper
def fetch_line(table: int, place: int) -> None:
    for stream in range(NUM_STREAMS):
        prefetch(as_longs(table)[stream] + place)
