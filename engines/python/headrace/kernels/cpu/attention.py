"""Attention over the paged KV cache, with an online softmax. One kernel serves prefill and decode.

A task takes all queries of one query tile that share a KV head, so that it fetches each block once. It updates the
softmax after each span: _SPAN consecutive blocks. Spans start at fixed positions, and a masked position adds exactly
zero, so a query's result does not depend on the rest of the batch.
"""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.kernels.cpu.emit import LANES
from headrace.kernels.cpu.formats import FP32, GROUP, Inputs, put_inputs
from headrace.kernels.cpu.jit import helper
from headrace.kernels.cpu.kv_cache import BLOCK_SIZE, CACHE_FIELDS, KvCache, transpose_tile
from headrace.kernels.cpu.layout import LAYOUT_FIELDS, QUERY_TILE_ROWS, Layout
from headrace.kernels.cpu.memory import as_floats, as_ints, as_longs, round_up
from headrace.kernels.cpu.program import Operation, Per, compile_task, record
from headrace.kernels.cpu.streams import NUM_STREAMS, TABLE_BYTES, fetch
from headrace.kernels.cpu.tile import TILE_FIELDS, multiply_pair, multiply_tile, tile_arguments, widen
from headrace.kernels.cpu.vectors import (
    capped,
    exp,
    filled,
    if_at_least,
    lane_numbers,
    largest,
    load,
    maximum,
    sigmoid,
    store,
    total,
)

_BUFFERS = ("seen", "sums", "queries", "mixed", "scores", "wide")  # Scratch buffers, after the streams.
_OPTIONS = ("gates", "window", "sinks", "growth_period")
_FIELDS = (*CACHE_FIELDS, *LAYOUT_FIELDS, *TILE_FIELDS, *_BUFFERS, *_OPTIONS, "qkv", "qkv_width", "zeros", "out")
_ARGUMENTS = record(*_FIELDS, floats=["scale", "cap", "growth_rate"])
_SPAN = NUM_STREAMS
_ROWS = FP32.tile_rows
_ROW_BYTES = GROUP * 4
_TILE_BYTES = _ROWS * _ROW_BYTES  # One group of a row tile's activations, or its scores for one block.
_LOWEST = np.float32(-3e38)  # Finite, so that a fully masked span leaves the softmax unchanged.


def attend(
    qkv: NDArray[np.float32],
    gates: NDArray[np.float32] | None,
    layout: Layout,
    kv_cache: KvCache,
    scale: float,
    window: int | None,
    cap: float | None,
    out: Inputs,
    sinks: NDArray[np.float32] | None = None,
    query_growth: tuple[float, int] | None = None,
) -> Operation:
    """`window` is the sliding window and `cap` the scores' softcap. The output is multiplied by sigmoid(gates)."""
    arguments = {**kv_cache.arguments(), **layout.arguments(), **tile_arguments(kv_cache.form), "qkv": qkv}
    arguments |= {"qkv_width": qkv.shape[1], "sinks": sinks}
    arguments["growth_rate"], arguments["growth_period"] = query_growth or (0, 0)
    arguments |= {"window": window or layout.max_blocks * BLOCK_SIZE, "zeros": np.zeros(2 * _TILE_BYTES, np.uint8)}
    num_queries = round_up(QUERY_TILE_ROWS * kv_cache.num_heads // kv_cache.num_kv_heads, _ROWS)
    head_size, arguments["gates"] = kv_cache.padded_head_size, gates
    widths = (GROUP, GROUP, head_size, head_size, _SPAN * BLOCK_SIZE)
    *places, end = np.cumsum([TABLE_BYTES, *(4 * num_queries * width for width in widths), 2 * head_size * _ROW_BYTES])
    arguments |= {**dict(zip(_BUFFERS, places, strict=True)), "out": out.data, "scale": scale, "cap": cap or 0}
    return Operation(_attend(out.form.name), arguments, kv_cache.num_kv_heads, Per.QUERY_TILE, int(end))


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
            _init_query(op, scratch, q, first_row + q // group_size, kv_head * group_size + q % group_size)
        _attend_spans(
            op, scratch, count, op.cache + kv_head * op.head_bytes, op.tables + as_ints(op.table_starts)[first_row] * 4
        )
        for q in range(count):
            row, head = first_row + q // group_size, kv_head * group_size + q % group_size
            weight = total(load(scratch + op.sums, q * GROUP))
            for group in range(num_groups):
                values = _address(scratch + op.mixed, num_groups, q, group)
                low, high = load(values, 0) / weight, load(values, LANES) / weight
                if op.gates:
                    gate = ((row * op.num_query_heads + head) * num_groups + group) * GROUP
                    low, high = low * sigmoid(load(op.gates, gate)), high * sigmoid(load(op.gates, gate + LANES))
                put_inputs(
                    out_format, op.out, op.num_query_heads * num_groups, row, head * num_groups + group, low, high
                )

    return attention_task


@helper
def _address(array: int, num_groups: int, q: int, group: int) -> int:
    """The address of one group of query `q`, in a buffer that is laid out as float32 activations."""
    return array + (q // _ROWS * num_groups + group) * _TILE_BYTES + q % _ROWS * _ROW_BYTES


@helper
def _init_query(op: Any, scratch: int, q: int, row: int, head: int) -> None:
    """`seen` gets the query's first and last visible position; `sums` its partial denominators, then its max score."""
    position, seen, num_groups = as_ints(op.positions)[row], as_longs(scratch + op.seen), op.head_size // GROUP
    seen[2 * q], seen[2 * q + 1] = max(0, position + 1 - op.window), as_ints(op.last_seen)[row]
    store(scratch + op.sums, q * GROUP, 0.0)
    as_floats(scratch + op.sums)[q * GROUP + LANES] = _LOWEST
    if op.sinks:
        sums = as_floats(scratch + op.sums + q * _ROW_BYTES)
        sums[0], sums[LANES] = 1, as_floats(op.sinks)[head]
    query, scale = op.qkv + (row * op.qkv_width + head * op.head_size) * 4, op.scale
    if op.growth_period:
        scale *= np.float32(1 + op.growth_rate * math.log1p(position // op.growth_period))
    for i in range(0, op.head_size, LANES):
        store(_address(scratch + op.queries, num_groups, q, i // GROUP), i % GROUP, load(query, i) * scale)
        store(_address(scratch + op.mixed, num_groups, q, i // GROUP), i % GROUP, 0.0)


@helper
def _blocks_seen(op: Any, scratch: int, q: int, count: int) -> Any:
    """The first and the end of the blocks that are visible to the `count` queries from `q` on."""
    seen = as_longs(scratch + op.seen)
    return seen[2 * q] // BLOCK_SIZE, seen[2 * (q + count) - 1] // BLOCK_SIZE + 1


@helper
def _attend_spans(op: Any, scratch: int, count: int, keys: int, table: int) -> None:
    """Prefetches a span's values during its QK matmul, and the next span's keys during its PV matmul."""
    first_block, end_block = _blocks_seen(op, scratch, 0, count)
    values = keys + op.block_bytes - op.key_bytes
    _aim_streams(op, scratch, keys, table, first_block, min(end_block, (first_block // _SPAN + 1) * _SPAN))
    fetch(scratch, op.key_bytes)
    for span in range(first_block // _SPAN * _SPAN, end_block, _SPAN):
        first, end = max(span, first_block), min(span + _SPAN, end_block)
        share = op.key_bytes // (end - first)
        _aim_streams(op, scratch, values, table, first, end)
        for block in range(first, end, 2):
            _matmul_qk(op, scratch, count, keys, table, block, min(2, end - block), (block - first) * share, share)
        for q in range(0, count, _ROWS):
            low, high = _blocks_seen(op, scratch, q, min(_ROWS, count - q))
            for query in range(q, min(q + _ROWS, count)):
                _update_softmax(op, scratch, query, max(first, low), min(end, high))
        if end < end_block:
            _aim_streams(op, scratch, keys, table, end, min(end + _SPAN, end_block))
        for block in range(first, end):
            panels = values + as_ints(table)[block] * op.block_bytes
            _matmul_pv(op, scratch, count, panels, block, (block - first) * share, share * (end < end_block))


@helper
def _aim_streams(op: Any, streams: int, blocks: int, table: int, first: int, end: int) -> None:
    for stream in range(NUM_STREAMS):
        as_longs(streams)[stream] = blocks + as_ints(table)[min(first + stream, end - 1)] * op.block_bytes


@helper
def _matmul_qk(
    op: Any, scratch: int, count: int, keys: int, table: int, block: int, width: int, ahead: int, share: int
) -> None:
    """The QK matmul over `width` blocks. For each block it prefetches `share` bytes of each stream."""
    num_groups, wide = op.head_size // GROUP, scratch + op.wide
    panels = keys + as_ints(table)[block] * op.block_bytes, keys + as_ints(table)[block + width - 1] * op.block_bytes
    is_pair, wide_bytes = width == 2 and count >= op.many_rows, op.head_size * _ROW_BYTES
    if is_pair and op.widener:
        widen(op.widener, panels[0], num_groups, wide)
        widen(op.widener, panels[1], num_groups, wide + wide_bytes)
        panels = wide, wide + wide_bytes
    pace = -(-share * (1 + is_pair) // (num_groups * -(-count // _ROWS)))
    for side in range(1 if is_pair else width):
        for q in range(0, count, _ROWS):
            rows, queries = min(_ROWS, count - q), _address(scratch + op.queries, num_groups, q, 0)
            first, end = _blocks_seen(op, scratch, q, rows)
            scores = _address(scratch + op.scores, _SPAN, q, (block + side) % _SPAN)
            operands = (rows, queries, panels[side], num_groups, op.zeros, 0, scores, _ROW_BYTES, scratch, ahead, pace)
            if is_pair and first - 1 <= block < end:
                multiply_pair(op.pair_tile, *operands + (panels[1] - panels[0], _TILE_BYTES))  # noqa: RUF005
            elif not is_pair and first <= block + side < end:
                multiply_tile(op.tile, *operands)
            ahead += num_groups * pace


@helper
def _matmul_pv(op: Any, scratch: int, count: int, panels: int, block: int, ahead: int, share: int) -> None:
    """The PV matmul over one block, whose values are one panel for each group of dimensions."""
    num_groups = op.head_size // GROUP
    is_pair, square_bytes = num_groups % 2 == 0 and count >= op.many_rows, op.key_bytes // num_groups
    if op.key_bytes == op.block_bytes:
        is_pair, panels, square_bytes = True, _keys_as_values(op, scratch + op.wide, panels), GROUP * _ROW_BYTES
    elif is_pair and op.widener:
        widen(op.widener, panels, num_groups, scratch + op.wide)
        panels, square_bytes = scratch + op.wide, GROUP * _ROW_BYTES
    pace = -(-share * (1 + is_pair) // (num_groups * -(-count // _ROWS)))
    for q in range(0, count, _ROWS):
        rows, weights = min(_ROWS, count - q), _address(scratch + op.scores, _SPAN, q, block % _SPAN)
        first, end = _blocks_seen(op, scratch, q, rows)
        for group in range(0, num_groups if first <= block < end else 0, 1 + is_pair):
            out, square = _address(scratch + op.mixed, num_groups, q, group), panels + group * square_bytes
            operands = (rows, weights, square, 1, out, _ROW_BYTES, out, _ROW_BYTES, scratch, ahead, pace)
            if is_pair:
                multiply_pair(op.pair_tile, *operands + (square_bytes, _TILE_BYTES))  # noqa: RUF005
            else:
                multiply_tile(op.tile, *operands)
            ahead += pace


@helper
def _keys_as_values(op: Any, wide: int, keys: int) -> int:
    """The address of a block's keys, laid out as float32 values. A latent head has an even number of groups."""
    if op.widener:
        widen(op.widener, keys, op.head_size // GROUP, wide)
        keys = wide
    values = wide + op.head_size * _ROW_BYTES
    for first in range(0, op.head_size, LANES):
        group, dimension = divmod(first, GROUP)
        for token in range(0, BLOCK_SIZE, LANES):
            target = values + (group * BLOCK_SIZE + token) * _ROW_BYTES + dimension * 4
            transpose_tile(keys + first * _ROW_BYTES + token * 4, target)
    return values


@helper
def _update_softmax(op: Any, scratch: int, q: int, first_block: int, end_block: int) -> None:
    """The online softmax: exponentiates a query's scores in one span, and rescales its sums to the new maximum."""
    first, last = as_longs(scratch + op.seen)[2 * q], as_longs(scratch + op.seen)[2 * q + 1]
    scores, state = _address(scratch + op.scores, _SPAN, q, 0), scratch + op.sums + q * _ROW_BYTES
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
            mixed = _address(scratch + op.mixed, op.head_size // GROUP, q, i // GROUP)
            store(mixed, i % GROUP, load(mixed, i % GROUP) * factor)
    for block in range(first_block, end_block):
        row = scores + block % _SPAN * _TILE_BYTES
        for i in (0, LANES):
            weight = exp(load(row, i) - peak)
            store(row, i, weight)
            weights = weights + weight
    store(state, 0, weights)
    as_floats(state)[LANES] = peak
