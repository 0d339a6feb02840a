"""Attention over the paged KV cache, with an online softmax. One kernel serves prefill and decode.

A task takes all queries of one query tile that share a KV head, so that it fetches each block once. It updates the
softmax after each span of blocks, and merges it into the total after each segment. Both start at fixed positions, and a
masked position adds exactly zero, so a query's result depends neither on the batch nor on which threads had its keys.
"""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.kernels.cpu import softmax
from headrace.kernels.cpu.emit import LANES
from headrace.kernels.cpu.formats import GROUP, Inputs, put_inputs
from headrace.kernels.cpu.int8_cache import VALUES, put_attention_weights, rotate, value_scales
from headrace.kernels.cpu.jit import helper
from headrace.kernels.cpu.kv_cache import BLOCK_SIZE, CACHE_FIELDS, KvCache, transpose_tile
from headrace.kernels.cpu.layout import LAYOUT_FIELDS, NO_SLOT, QUERY_TILE_ROWS, SEGMENT_BLOCKS, SPLIT_ROWS, Layout
from headrace.kernels.cpu.memory import as_floats, as_ints, as_longs, round_up
from headrace.kernels.cpu.program import Operation, Per, compile_task, record
from headrace.kernels.cpu.softmax import SPAN
from headrace.kernels.cpu.streams import LINE_BYTES, TABLE_BYTES, fetch, fetch_line
from headrace.kernels.cpu.tile import TILE_FIELDS, multiply_pair, multiply_tile, tile_arguments, widen
from headrace.kernels.cpu.vectors import load, sigmoid, store, total

_BUFFERS = ("value_blocks", "seen", "totals", "parts", "queries", "scores", "weights", "wide")  # After the streams.
_OPTIONS = ("gates", "window", "sinks", "growth_period", "merges", "num_threads")
_OTHERS = ("value_tile", "value_pair_tile", "qkv", "qkv_width", "zeros", "partials", "state_bytes", "out")
_FIELDS = (*CACHE_FIELDS, *LAYOUT_FIELDS, *TILE_FIELDS, *_BUFFERS, *_OPTIONS, *_OTHERS)
_ARGUMENTS = record(*_FIELDS, floats=["scale", "cap", "growth_rate"])
_ROW_BYTES = GROUP * 4


def partials_shape(layout: Layout, kv_cache: KvCache) -> tuple[int, int]:
    return layout.max_slots * SPLIT_ROWS * kv_cache.num_heads, GROUP + kv_cache.padded_head_size


def attend(
    qkv: NDArray[np.float32],
    gates: NDArray[np.float32] | None,
    layout: Layout,
    kv_cache: KvCache,
    partials: NDArray[np.float32],
    scale: float,
    window: int | None,
    cap: float | None,
    out: Inputs,
    sinks: NDArray[np.float32] | None = None,
    query_growth: tuple[float, int] | None = None,
) -> Operation:
    """`window` is the sliding window and `cap` the scores' softcap. The output is multiplied by sigmoid(gates)."""
    form, head_size = kv_cache.form, kv_cache.padded_head_size
    of_values = tile_arguments(VALUES if form.is_integer else form)
    arguments = {**kv_cache.arguments(), **layout.arguments(), **tile_arguments(form), "qkv": qkv, "gates": gates}
    arguments |= {"value_tile": of_values["tile"], "value_pair_tile": of_values["pair_tile"], "partials": partials}
    arguments |= {"qkv_width": qkv.shape[1], "sinks": sinks, "state_bytes": 4 * (GROUP + head_size), "merges": False}
    arguments["growth_rate"], arguments["growth_period"] = query_growth or (0, 0)
    arguments |= {"window": window or layout.max_blocks * BLOCK_SIZE, "out": out.data, "scale": scale, "cap": cap or 0}
    arguments["num_threads"] = layout.num_threads
    arguments["zeros"] = np.zeros(2 * form.tile_rows * _ROW_BYTES, np.uint8)
    num_queries = round_up(QUERY_TILE_ROWS * kv_cache.num_heads // kv_cache.num_kv_heads, form.tile_rows)
    widths = (LANES, GROUP + head_size, GROUP + head_size, head_size, SPAN * BLOCK_SIZE, SPAN * LANES)
    sizes = TABLE_BYTES, 8 * SPAN, *(4 * num_queries * width for width in widths), 2 * head_size * _ROW_BYTES
    *places, end = np.cumsum(sizes)
    arguments |= dict(zip(_BUFFERS, places, strict=True))
    task, count = _attend(out.form.name), kv_cache.num_kv_heads
    if window:
        return Operation(task, arguments, count, Per.QUERY_TILE, int(end))
    merging = Operation(task, arguments | {"merges": True}, count, Per.SPLIT_TILE, int(end))
    return Operation(task, arguments, count, Per.KEY_RANGE, int(end), then=merging)


@cache
def _attend(out_format: str) -> Any:
    @compile_task(_ARGUMENTS)
    def attention_task(op: Any, task: int, num_rows: int, scratch: int) -> None:
        number, kv_head = divmod(task, op.num_kv_heads)
        item = as_ints(op.splits + 12 * number if op.merges else op.items + 16 * number)
        group_size, num_groups = op.num_query_heads // op.num_kv_heads, op.head_size // GROUP
        first_row = as_ints(op.tile_starts)[item[0]]
        count = (as_ints(op.tile_starts)[item[0] + 1] - first_row) * group_size
        # Query q is head q % group_size of the group, in row q // group_size.
        for q in range(count):
            _init_total(op, scratch + op.totals + q * op.state_bytes, kv_head * group_size + q % group_size)
        if op.merges:
            for slot in range(item[1], item[2]):
                _merge_all(op, scratch + op.totals, _partials(op, slot, kv_head), count)
        else:
            for q in range(count):
                _init_query(op, scratch, q, first_row + q // group_size, kv_head * group_size + q % group_size)
            keys, table = op.cache + kv_head * op.head_bytes, op.tables + as_ints(op.table_starts)[first_row] * 4
            parts = scratch + op.parts if item[3] == NO_SLOT else _partials(op, item[3], kv_head)
            _attend_spans(op, scratch, count, keys, table, item, parts, task + op.num_threads)
            if item[3] != NO_SLOT:
                return
            _merge_all(op, scratch + op.totals, parts, count)
        for q in range(count):
            row, head = first_row + q // group_size, kv_head * group_size + q % group_size
            state = scratch + op.totals + q * op.state_bytes
            weight = total(load(state, 0))
            if op.is_int8:
                rotate(state + _ROW_BYTES, op.head_size)
            for group in range(num_groups):
                low, high = load(state, (1 + group) * GROUP) / weight, load(state, (1 + group) * GROUP + LANES) / weight
                if op.gates:
                    gate = ((row * op.num_query_heads + head) * num_groups + group) * GROUP
                    low, high = low * sigmoid(load(op.gates, gate)), high * sigmoid(load(op.gates, gate + LANES))
                put_inputs(
                    out_format, op.out, op.num_query_heads * num_groups, row, head * num_groups + group, low, high
                )

    return attention_task


@helper
def _partials(op: Any, slot: int, kv_head: int) -> int:
    group_size = op.num_query_heads // op.num_kv_heads
    return op.partials + (slot * op.num_query_heads + kv_head * group_size) * SPLIT_ROWS * op.state_bytes


@helper
def _merge_all(op: Any, totals: int, parts: int, count: int) -> None:
    for q in range(count):
        softmax.merge(totals + q * op.state_bytes, parts + q * op.state_bytes, op.head_size)


@helper
def _init_total(op: Any, state: int, head: int) -> None:
    softmax.clear(state, op.head_size)
    if op.sinks:
        as_floats(state)[0], as_floats(state)[LANES] = 1, as_floats(op.sinks)[head]


@helper
def _init_query(op: Any, scratch: int, q: int, row: int, head: int) -> None:
    """Packs the query for the QK matmul. `seen` gets its first and last visible position."""
    position, seen, num_groups = as_ints(op.positions)[row], as_longs(scratch + op.seen), op.head_size // GROUP
    seen[2 * q], seen[2 * q + 1] = max(0, position + 1 - op.window), as_ints(op.last_seen)[row]
    query, scale, own = op.qkv + (row * op.qkv_width + head * op.head_size) * 4, op.scale, scratch + op.wide
    if op.growth_period:
        scale *= np.float32(1 + op.growth_rate * math.log1p(position // op.growth_period))
    for i in range(0, op.head_size, LANES):
        store(own, i, load(query, i) * scale)
    if op.is_int8:
        rotate(own, op.head_size)
    for group in range(num_groups):
        low, high = load(own, group * GROUP), load(own, group * GROUP + LANES)
        if op.is_int8:
            put_inputs("int8", scratch + op.queries, num_groups, q, group, low, high)
        else:
            put_inputs("fp32", scratch + op.queries, num_groups, q, group, low, high)


@helper
def _blocks_seen(op: Any, scratch: int, q: int, count: int) -> Any:
    """The first and the end of the blocks that are visible to the `count` queries from `q` on."""
    seen = as_longs(scratch + op.seen)
    return seen[2 * q] // BLOCK_SIZE, seen[2 * (q + count) - 1] // BLOCK_SIZE + 1


@helper
def _attend_spans(
    op: Any, scratch: int, count: int, keys: int, table: int, item: Any, parts: int, following: int
) -> None:
    """Leaves the last segment in `parts`, unmerged.

    It prefetches a span's values during its QK matmul, and the next span's keys during its softmax and PV matmul.
    After the last span come those of `following`, the task that this thread will probably take next.
    """
    first_block, end_block = _blocks_seen(op, scratch, 0, count)
    first_block, end_block = max(first_block, item[1]), min(end_block, item[2])
    values = keys + op.block_bytes - op.key_bytes
    _aim_streams(op, scratch, keys, table, first_block, min(end_block, (first_block // SPAN + 1) * SPAN))
    fetch(scratch, op.key_bytes)
    for span in range(first_block // SPAN * SPAN, end_block, SPAN):
        first, end = max(span, first_block), min(span + SPAN, end_block)
        if first == first_block or span % SEGMENT_BLOCKS == 0:
            _merge_all(op, scratch + op.totals, parts, count * (first > first_block))
            for q in range(count):
                softmax.clear(parts + q * op.state_bytes, op.head_size)
        share = op.key_bytes // (end - first)
        _aim_streams(op, scratch, values, table, first, end)
        for block in range(first, end):
            as_longs(scratch + op.value_blocks)[block - span] = values + as_ints(table)[block] * op.block_bytes
        for block in range(first, end, 2):
            _matmul_qk(op, scratch, count, keys, table, block, min(2, end - block), (block - first) * share, share)
        if end < end_block:
            _aim_streams(op, scratch, keys, table, end, min(end + SPAN, end_block))
        else:
            _aim_at_task(op, scratch, following)
        early = op.key_bytes * 2 // 5  # The softmax's share of the time.
        _update_softmax(op, scratch, count, first, end, parts, early)
        share = (op.key_bytes - early) // (end - first)
        for block in range(first, end):
            _matmul_pv(op, scratch, count, parts, block, early + (block - first) * share, share)


@helper
def _aim_at_task(op: Any, streams: int, task: int) -> None:
    """Points the streams at the first keys of the task, if the step has it."""
    number, kv_head = divmod(task, op.num_kv_heads)
    if number < as_ints(op.item_count)[0]:
        item = as_ints(op.items + 16 * number)
        row = as_ints(op.tile_starts)[item[0]]
        keys, table = op.cache + kv_head * op.head_bytes, op.tables + as_ints(op.table_starts)[row] * 4
        position = as_ints(op.positions)[row]
        first = max(item[1], (position + 1 - op.window) // BLOCK_SIZE)
        _aim_streams(op, streams, keys, table, first, position // BLOCK_SIZE + 1)


@helper
def _update_softmax(op: Any, scratch: int, count: int, first: int, end: int, parts: int, share: int) -> None:
    """Each pass runs over a tile's rows, whose long chains of dependent instructions can then overlap.

    It prefetches `share` bytes of each stream.
    """
    for q in range(0, count, op.tile_rows):
        rows, states = min(op.tile_rows, count - q), parts + q * op.state_bytes
        low, high = _blocks_seen(op, scratch, q, rows)
        low, high, all_scores = max(first, low), min(end, high), scratch + op.scores + q * SPAN * _ROW_BYTES
        all_packed = scratch + op.weights + q * SPAN * op.group_bytes
        for row in range(rows):
            seen = scratch + op.seen + 16 * (q + row)
            softmax.raise_peak(op, states + row * op.state_bytes, seen, all_scores + row * _ROW_BYTES, low, high)
        for place in range(low % SPAN, low % SPAN + high - low):
            scores = all_scores + place * op.tile_rows * _ROW_BYTES
            packed = all_packed + place * op.tile_rows * op.group_bytes
            for ahead in range(place * LINE_BYTES, share if q == 0 else 0, SPAN * LINE_BYTES):
                fetch_line(scratch, ahead)
            if op.is_int8:
                low_scales, high_scales = value_scales(as_longs(scratch + op.value_blocks)[place])
                for row in range(rows):
                    state, own = states + row * op.state_bytes, scores + row * _ROW_BYTES
                    softmax.weigh_for_int8(state, own, low_scales, high_scales, packed + row * op.group_bytes)
            else:
                for row in range(rows):
                    softmax.weigh(states + row * op.state_bytes, scores + row * _ROW_BYTES)
        for place in range(low % SPAN, low % SPAN + high - low if op.is_int8 else 0):
            for row in range(place * op.tile_rows, place * op.tile_rows + rows):
                put_attention_weights(all_packed + row * op.group_bytes, all_scores + row * _ROW_BYTES)


@helper
def _aim_streams(op: Any, streams: int, blocks: int, table: int, first: int, end: int) -> None:
    for stream in range(SPAN):
        as_longs(streams)[stream] = blocks + as_ints(table)[min(first + stream, end - 1)] * op.block_bytes


@helper
def _matmul_qk(
    op: Any, scratch: int, count: int, keys: int, table: int, block: int, width: int, ahead: int, share: int
) -> None:
    """The QK matmul over `width` blocks. For each block it prefetches `share` bytes of each stream."""
    num_groups, wide, tile_bytes = op.head_size // GROUP, scratch + op.wide, op.tile_rows * _ROW_BYTES
    panels = keys + as_ints(table)[block] * op.block_bytes, keys + as_ints(table)[block + width - 1] * op.block_bytes
    is_pair, wide_bytes = width == 2 and count >= op.many_rows, op.head_size * _ROW_BYTES
    if is_pair and op.widener:
        widen(op.widener, panels[0], num_groups, wide)
        widen(op.widener, panels[1], num_groups, wide + wide_bytes)
        panels = wide, wide + wide_bytes
    pace = -(-share * (1 + is_pair) // (num_groups * -(-count // op.tile_rows)))
    for side in range(1 if is_pair else width):
        for q in range(0, count, op.tile_rows):
            rows, queries = min(op.tile_rows, count - q), scratch + op.queries + q * num_groups * op.group_bytes
            first, end = _blocks_seen(op, scratch, q, rows)
            scores = scratch + op.scores + q * SPAN * _ROW_BYTES + (block + side) % SPAN * tile_bytes
            operands = (rows, queries, panels[side], num_groups, op.zeros, 0, scores, _ROW_BYTES, scratch, ahead, pace)
            if is_pair and first - 1 <= block < end:
                multiply_pair(op.pair_tile, *operands + (panels[1] - panels[0], tile_bytes))  # noqa: RUF005
            elif not is_pair and first <= block + side < end:
                multiply_tile(op.tile, *operands)
            ahead += num_groups * pace


@helper
def _matmul_pv(op: Any, scratch: int, count: int, parts: int, block: int, ahead: int, share: int) -> None:
    """The PV matmul over one block, whose values are one panel for each group of dimensions."""
    num_groups, panels = op.head_size // GROUP, as_longs(scratch + op.value_blocks)[block % SPAN]
    is_pair, square_bytes = num_groups % 2 == 0 and count >= op.many_rows, op.key_bytes // num_groups
    if op.key_bytes == op.block_bytes:
        is_pair, panels, square_bytes = True, _keys_as_values(op, scratch + op.wide, panels), GROUP * _ROW_BYTES
    elif is_pair and op.widener:
        widen(op.widener, panels, num_groups, scratch + op.wide)
        panels, square_bytes = scratch + op.wide, GROUP * _ROW_BYTES
    pace = -(-share * (1 + is_pair) // (num_groups * -(-count // op.tile_rows)))
    all_weights = scratch + (op.weights if op.is_int8 else op.scores) + block % SPAN * op.tile_rows * op.group_bytes
    for q in range(0, count, op.tile_rows):
        rows, weights = min(op.tile_rows, count - q), all_weights + q * SPAN * op.group_bytes
        first, end = _blocks_seen(op, scratch, q, rows)
        for group in range(0, num_groups if first <= block < end else 0, 1 + is_pair):
            out, square = parts + q * op.state_bytes + (1 + group) * _ROW_BYTES, panels + group * square_bytes
            operands = (rows, weights, square, 1, out, op.state_bytes, out, op.state_bytes, scratch, ahead, pace)
            if is_pair:
                multiply_pair(op.value_pair_tile, *operands + (square_bytes, _ROW_BYTES))  # noqa: RUF005
            else:
                multiply_tile(op.value_tile, *operands)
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
