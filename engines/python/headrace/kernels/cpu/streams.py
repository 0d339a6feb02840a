"""Fetches weights ahead of their use, from several pages in turn.

A CPU's own prefetcher follows each page apart. With eight on the go, a core reads a quarter faster than with one.
A table of streams is NUM_STREAMS addresses.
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
    """Fills the table with the parts of two ranges of one size. Returns the length of each part."""
    length = 2 * num_bytes // NUM_STREAMS
    for stream in range(NUM_STREAMS):
        as_longs(table)[stream] = (second if stream % 2 else first) + stream // 2 * length
    return length


@helper
def fetch(table: int, length: int) -> None:
    """For what a task begins with, which no earlier product could fetch."""
    for place in range(0, length, LINE_BYTES):
        for stream in range(NUM_STREAMS):
            prefetch(as_longs(table)[stream] + place)
