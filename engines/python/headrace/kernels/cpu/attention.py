"""Causal attention over the paged cache, the same for prompts as for decoding.

A task takes the queries that share one key head in one query tile, so that each block is fetched once for them all.
The softmax is brought up to date after each span of blocks. Spans lie at absolute positions, and a hidden position
adds exactly zero, so a query's result does not depend on its neighbours.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.kernels.cpu.emit import LANES
from headrace.kernels.cpu.formats import FP32, GROUP, Inputs, put_inputs
from headrace.kernels.cpu.jit import helper
from headrace.kernels.cpu.kv_cache import BLOCK_SIZE, CACHE_FIELDS, KvCache
from headrace.kernels.cpu.layout import LAYOUT_FIELDS, QUERY_TILE_ROWS, Layout
from headrace.kernels.cpu.memory import as_floats, as_ints, as_longs, round_up
from headrace.kernels.cpu.program import Operation, Per, compile_task, record
from headrace.kernels.cpu.streams import NUM_STREAMS, TABLE_BYTES, fetch
from headrace.kernels.cpu.tile import MAX_NARROW_TILES, TILE_FIELDS, multiply_tile, tile_arguments, widen
from headrace.kernels.cpu.vectors import (
    capped,
    exp,
    filled,
    if_at_least,
    lane_numbers,
    largest,
    load,
    maximum,
    store,
    total,
)

_PLACES = ("seen", "sums", "queries", "mixed", "scores", "wide")  # In the thread's scratch memory, after the streams.
_FIELDS = (*CACHE_FIELDS, *LAYOUT_FIELDS, *TILE_FIELDS, *_PLACES, "qkv", "window", "zeros", "out")
_ARGUMENTS = record(*_FIELDS, floats=["scale", "cap"])
_SPAN = NUM_STREAMS
_ROWS = FP32.tile_rows
_ROW_BYTES = GROUP * 4
_TILE_BYTES = _ROWS * _ROW_BYTES  # One group of inputs for a row tile, which is also one block of its scores.
_LOWEST = np.float32(-3e38)  # Finite, so that a span in which a query sees nothing changes nothing.


def attend(
    qkv: NDArray[np.float32],
    layout: Layout,
    kv_cache: KvCache,
    layer: int,
    scale: float,
    window: int | None,
    cap: float | None,
    out: Inputs,
) -> Operation:
    """A query sees its last `window` positions. Scores are bent to stay under `cap`."""
    heads = kv_cache.heads
    arguments = {**kv_cache.arguments(layer), **layout.arguments(), **tile_arguments(kv_cache.form), "qkv": qkv}
    arguments |= {"window": window or layout.max_blocks * BLOCK_SIZE, "zeros": np.zeros(GROUP, np.float32)}
    num_queries = round_up(QUERY_TILE_ROWS * heads.num_query // heads.num_kv, _ROWS)
    widths = (GROUP, GROUP, heads.padded_size, heads.padded_size, _SPAN * BLOCK_SIZE)
    *places, end = np.cumsum(
        [TABLE_BYTES, *(4 * num_queries * each for each in widths), 4 * BLOCK_SIZE * heads.padded_size]
    )
    arguments |= {**dict(zip(_PLACES, places, strict=True)), "out": out.data, "scale": scale, "cap": cap or 0}
    return Operation(_attend(out.form.name), arguments, heads.num_kv, Per.QUERY_TILE, int(end))


@cache
def _attend(out_format: str) -> Any:
    @compile_task(_ARGUMENTS)
    def attention_task(op: Any, task: int, num_rows: int, scratch: int) -> None:
        tile, kv_head = divmod(task, op.num_kv_heads)
        group_size, num_groups = op.num_query_heads // op.num_kv_heads, op.head_size // GROUP
        first_row = as_ints(op.tile_starts)[tile]
        count = (as_ints(op.tile_starts)[tile + 1] - first_row) * group_size
        # Query q is head q % group_size of the group, in row q // group_size.
        for q in range(count):
            _begin(op, scratch, q, first_row + q // group_size, kv_head * group_size + q % group_size)
        _walk(
            op, scratch, count, op.cache + kv_head * op.head_bytes, op.tables + as_ints(op.table_starts)[first_row] * 4
        )
        for q in range(count):
            row, head = first_row + q // group_size, kv_head * group_size + q % group_size
            weight = total(load(scratch + op.sums, q * GROUP))
            for group in range(num_groups):
                values = _place(scratch + op.mixed, num_groups, q, group)
                low, high = load(values, 0) / weight, load(values, LANES) / weight
                put_inputs(
                    out_format, op.out, op.num_query_heads * num_groups, row, head * num_groups + group, low, high
                )

    return attention_task


@helper
def _place(array: int, num_groups: int, q: int, group: int) -> int:
    """In the layout of float32 inputs."""
    return array + (q // _ROWS * num_groups + group) * _TILE_BYTES + q % _ROWS * _ROW_BYTES


@helper
def _begin(op: Any, scratch: int, q: int, row: int, head: int) -> None:
    """`seen` has each query's first and last position, and `sums` a vector of its weights and then its peak score."""
    position, seen, num_groups = as_ints(op.positions)[row], as_longs(scratch + op.seen), op.head_size // GROUP
    seen[2 * q], seen[2 * q + 1] = max(0, position + 1 - op.window), position
    store(scratch + op.sums, q * GROUP, 0.0)
    as_floats(scratch + op.sums)[q * GROUP + LANES] = _LOWEST
    query = op.qkv + (row * (op.num_query_heads + 2 * op.num_kv_heads) + head) * op.head_size * 4
    for i in range(0, op.head_size, LANES):
        store(_place(scratch + op.queries, num_groups, q, i // GROUP), i % GROUP, load(query, i) * op.scale)
        store(_place(scratch + op.mixed, num_groups, q, i // GROUP), i % GROUP, 0.0)


@helper
def _blocks_seen(op: Any, scratch: int, q: int, count: int) -> Any:
    """The first and the end, for the queries from `q` on."""
    seen = as_longs(scratch + op.seen)
    return seen[2 * q] // BLOCK_SIZE, seen[2 * (q + count) - 1] // BLOCK_SIZE + 1


@helper
def _walk(op: Any, scratch: int, count: int, keys: int, table: int) -> None:
    """While a span's keys are multiplied its values are fetched, and then the next span's keys."""
    first_block, end_block = _blocks_seen(op, scratch, 0, count)
    values = keys + op.block_bytes // 2
    _aim(op, scratch, keys, table, first_block, min(end_block, (first_block // _SPAN + 1) * _SPAN))
    fetch(scratch, op.block_bytes // 2)
    for span in range(first_block // _SPAN * _SPAN, end_block, _SPAN):
        first, end = max(span, first_block), min(span + _SPAN, end_block)
        share = op.block_bytes // 2 // (end - first)
        _aim(op, scratch, values, table, first, end)
        for block in range(first, end):
            panel = keys + as_ints(table)[block] * op.block_bytes
            _multiply(op, scratch, count, block, panel, (block - first) * share, share, False)
        for q in range(0, count, _ROWS):
            low, high = _blocks_seen(op, scratch, q, min(_ROWS, count - q))
            for each in range(q, min(q + _ROWS, count)):
                _exponentiate(op, scratch, each, max(first, low), min(end, high))
        if end < end_block:
            _aim(op, scratch, keys, table, end, min(end + _SPAN, end_block))
        for block in range(first, end):
            panel = values + as_ints(table)[block] * op.block_bytes
            _multiply(op, scratch, count, block, panel, (block - first) * share, share * (end < end_block), True)


@helper
def _aim(op: Any, streams: int, blocks: int, table: int, first: int, end: int) -> None:
    for stream in range(NUM_STREAMS):
        as_longs(streams)[stream] = blocks + as_ints(table)[min(first + stream, end - 1)] * op.block_bytes


@helper
def _multiply(
    op: Any, scratch: int, count: int, block: int, panel: int, ahead: int, share: int, are_values: bool
) -> None:
    """The queries by a block's keys, or the weights by its values. It prefetches `share` bytes of each stream."""
    num_groups, num_tiles = op.head_size // GROUP, -(-count // _ROWS)
    tile, square_bytes, pace = op.tile, op.block_bytes // 2 // num_groups, -(-share // (num_tiles * num_groups))
    if op.widener and num_tiles > MAX_NARROW_TILES:
        widen(op.widener, panel, num_groups, scratch + op.wide)
        tile, panel, square_bytes = op.wide_tile, scratch + op.wide, GROUP * _ROW_BYTES
    for q in range(0, count, _ROWS):
        rows, scores = min(_ROWS, count - q), _place(scratch + op.scores, _SPAN, q, block % _SPAN)
        first, end = _blocks_seen(op, scratch, q, rows)
        if first <= block < end and are_values:
            for group in range(num_groups):
                out, square = _place(scratch + op.mixed, num_groups, q, group), panel + group * square_bytes
                own = ahead + group * pace
                multiply_tile(tile, rows, scores, square, 1, out, _ROW_BYTES, out, _ROW_BYTES, scratch, own, pace)
        elif first <= block < end:
            queries = _place(scratch + op.queries, num_groups, q, 0)
            multiply_tile(tile, rows, queries, panel, num_groups, op.zeros, 0, scores, _ROW_BYTES, scratch, ahead, pace)
        ahead += num_groups * pace


@helper
def _exponentiate(op: Any, scratch: int, q: int, first_block: int, end_block: int) -> None:
    """Turns a query's scores in one span into weights, and scales what it has so far to the same peak."""
    first, last = as_longs(scratch + op.seen)[2 * q], as_longs(scratch + op.seen)[2 * q + 1]
    scores, state = _place(scratch + op.scores, _SPAN, q, 0), scratch + op.sums + q * _ROW_BYTES
    old_peak = as_floats(state)[LANES]
    peaks = filled(old_peak)
    for block in range(first_block, end_block):
        row, start = scores + block % _SPAN * _TILE_BYTES, block * BLOCK_SIZE
        for i in (0, LANES):
            if op.cap:
                store(row, i, capped(load(row, i), op.cap))
            if start < first or last < start + BLOCK_SIZE:
                position = lane_numbers() + (start + i)
                store(row, i, if_at_least(position, first, if_at_least(last, position, load(row, i), -np.inf), -np.inf))
            peaks = maximum(load(row, i), peaks)
    peak, weights = largest(peaks), load(state, 0)
    if peak > old_peak > _LOWEST:
        factor = exp(filled(old_peak - peak))
        weights = weights * factor
        for i in range(0, op.head_size, LANES):
            mixed = _place(scratch + op.mixed, op.head_size // GROUP, q, i // GROUP)
            store(mixed, i % GROUP, load(mixed, i % GROUP) * factor)
    for block in range(first_block, end_block):
        row = scores + block % _SPAN * _TILE_BYTES
        for i in (0, LANES):
            weight = exp(load(row, i) - peak)
            store(row, i, weight)
            weights = weights + weight
    store(state, 0, weights)
    as_floats(state)[LANES] = peak
