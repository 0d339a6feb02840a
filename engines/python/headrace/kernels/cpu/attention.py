"""Causal attention over the paged cache, the same for prompts as for decoding.

A task takes the queries that share one key head in one query tile, ROWS at a time. Every sum runs over absolute
positions, and a hidden position adds exactly zero, so a query's result does not depend on its neighbours.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.kernels.cpu.emit import LANES
from headrace.kernels.cpu.formats import FP32, GROUP, Format, put_inputs, sizes
from headrace.kernels.cpu.jit import helper
from headrace.kernels.cpu.kv_cache import BLOCK_SIZE, CACHE_FIELDS, KvCache
from headrace.kernels.cpu.layout import LAYOUT_FIELDS, Layout
from headrace.kernels.cpu.memory import as_floats, as_ints
from headrace.kernels.cpu.program import Operation, Per, compile_task, record
from headrace.kernels.cpu.tile import multiply_tile
from headrace.kernels.cpu.vectors import exp, filled, if_at_least, lane_numbers, largest, load, maximum, store, total

_ARGUMENTS = record(*CACHE_FIELDS, *LAYOUT_FIELDS, "qkv", "window", "zeros", "out", floats=["scale"])
_ROWS = FP32.tile_rows
_ROW_BYTES = GROUP * 4
_TILE_BYTES = _ROWS * _ROW_BYTES  # One group of inputs for all rows, which is also one block of scores.


def attend(
    qkv: NDArray[np.float32],
    layout: Layout,
    kv_cache: KvCache,
    layer: int,
    window: int | None,
    form: Format,
    out: NDArray[np.uint8],
) -> Operation:
    """Writes each query's result as inputs for a product in `form`. A query sees its last `window` positions."""
    heads = kv_cache.heads
    arguments = {**kv_cache.arguments(layer), **layout.arguments(), "qkv": qkv, "out": out, "scale": heads.size**-0.5}
    arguments |= {"window": window or layout.max_blocks * BLOCK_SIZE, "zeros": np.zeros(GROUP, np.float32)}
    scratch_bytes = (1 + 2 * heads.padded_size // GROUP + layout.max_blocks) * _TILE_BYTES
    return Operation(_attend(kv_cache.form.name, form.name), arguments, heads.num_kv, Per.QUERY_TILE, scratch_bytes)


@cache
def _attend(cache_format: str, out_format: str) -> Any:
    @compile_task(_ARGUMENTS)
    def attention_task(op: Any, task: int, num_rows: int, scratch: int) -> None:
        tile, kv_head = divmod(task, op.num_kv_heads)
        group_size, num_groups = op.num_query_heads // op.num_kv_heads, op.head_size // GROUP
        first_row, end_row = as_ints(op.tile_starts)[tile], as_ints(op.tile_starts)[tile + 1]
        table = op.tables + as_ints(op.table_starts)[first_row] * 4
        blocks = op.cache + kv_head * op.head_bytes
        positions, sums = as_ints(op.positions), as_floats(scratch)
        queries = scratch + _TILE_BYTES
        mixed = queries + num_groups * _TILE_BYTES
        scores = mixed + num_groups * _TILE_BYTES
        # Query q is head q % group_size of the group, in row q // group_size.
        for first in range(first_row * group_size, end_row * group_size, _ROWS):
            count = min(_ROWS, end_row * group_size - first)
            first_block = max(0, positions[first // group_size] + 1 - op.window) // BLOCK_SIZE
            num_blocks = positions[(first + count - 1) // group_size] // BLOCK_SIZE + 1 - first_block
            for q in range(count):
                row, head = divmod(first + q, group_size)
                _gather_query(op, row, kv_head * group_size + head, queries, q)
            _score(cache_format, op, count, queries, blocks, table + first_block * 4, num_blocks, scores)
            for q in range(count):
                last = positions[(first + q) // group_size] - first_block * BLOCK_SIZE
                sums[q] = _exponentiate(scores + q * _ROW_BYTES, num_blocks, last + 1 - op.window, last)
            _mix(cache_format, op, count, scores, blocks, table + first_block * 4, num_blocks, mixed)
            for q in range(count):
                row, head = divmod(first + q, group_size)
                for group in range(num_groups):
                    values = mixed + group * _TILE_BYTES + q * _ROW_BYTES
                    low, high = load(values, 0) / sums[q], load(values, LANES) / sums[q]
                    out_group = (kv_head * group_size + head) * num_groups + group
                    put_inputs(out_format, op.out, op.num_query_heads * num_groups, row, out_group, low, high)

    return attention_task


@helper
def _gather_query(op: Any, row: int, head: int, queries: int, q: int) -> None:
    query = op.qkv + (row * (op.num_query_heads + 2 * op.num_kv_heads) + head) * op.head_size * 4
    for i in range(0, op.head_size, GROUP):
        low, high = load(query, i) * op.scale, load(query, i + LANES) * op.scale
        put_inputs("fp32", queries, op.head_size // GROUP, q, i // GROUP, low, high)


@helper
def _score(name: str, op: Any, count: int, queries: int, blocks: int, table: int, num_blocks: int, scores: int) -> None:
    for i in range(num_blocks):
        keys = blocks + as_ints(table)[i] * op.block_bytes
        following = blocks + as_ints(table)[min(i + 1, num_blocks - 1)] * op.block_bytes
        if i + 1 == num_blocks:
            following = blocks + as_ints(table)[0] * op.block_bytes + op.block_bytes // 2
        out = scores + i * _TILE_BYTES
        multiply_tile(name, count, (queries, keys, op.head_size // GROUP, op.zeros, 0, out, _ROW_BYTES, following, 64))


@helper
def _exponentiate(scores: int, num_blocks: int, first: int, last: int) -> Any:
    """Turns one query's scores into weights, zero outside positions `first` to `last`. Returns their sum."""
    peak = filled(-np.inf)
    for block in range(num_blocks):
        for i in (0, LANES):
            row, position = scores + block * _TILE_BYTES, lane_numbers() + (block * BLOCK_SIZE + i)
            visible = if_at_least(position, first, if_at_least(last, position, load(row, i), -np.inf), -np.inf)
            store(row, i, visible)
            peak = maximum(visible, peak)
    top, weights = largest(peak), filled(0.0)
    for block in range(num_blocks):
        for i in (0, LANES):
            row = scores + block * _TILE_BYTES
            weight = exp(load(row, i) - top)
            store(row, i, weight)
            weights = weights + weight
    return total(weights)


@helper
def _mix(name: str, op: Any, count: int, weights: int, blocks: int, table: int, num_blocks: int, mixed: int) -> None:
    _, _, square_bytes = sizes(name)
    for i in range(num_blocks):
        values = blocks + as_ints(table)[i] * op.block_bytes + op.block_bytes // 2
        following = blocks + as_ints(table)[min(i + 1, num_blocks - 1)] * op.block_bytes + op.block_bytes // 2
        for group in range(op.head_size // GROUP):
            out, shift = mixed + group * _TILE_BYTES, group * square_bytes
            start, start_stride = (out, _ROW_BYTES) if i else (op.zeros, 0)
            inputs = weights + i * _TILE_BYTES
            operands = (inputs, values + shift, 1, start, start_stride, out, _ROW_BYTES, following + shift, 64)
            multiply_tile(name, count, operands)
