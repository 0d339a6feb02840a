"""Applies RoPE to queries and keys, on the way into the KV cache."""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.kernels.cpu.emit import LANES
from headrace.kernels.cpu.formats import GROUP
from headrace.kernels.cpu.int8_cache import put_key, put_value
from headrace.kernels.cpu.jit import helper
from headrace.kernels.cpu.kv_cache import BLOCK_SIZE, CACHE_FIELDS, KvCache, put_cached
from headrace.kernels.cpu.layout import LAYOUT_FIELDS, Layout
from headrace.kernels.cpu.memory import as_floats, as_ints
from headrace.kernels.cpu.norm import inverse_rms
from headrace.kernels.cpu.program import BAND_ROWS, Operation, Per, compile_task, record
from headrace.kernels.cpu.vectors import load, store

_ANGLE_ARGUMENTS = record("positions", "table", "num_pairs", "out", "head_size")
_FIELDS = ("qkv", "qkv_width", "angles", "norm_weights", "norms_values", "true_head_size")
_ARGUMENTS = record(*CACHE_FIELDS, *LAYOUT_FIELDS, *_FIELDS, floats=["epsilon"])


def rope_angles(layout: Layout, table: NDArray[np.float32], out: NDArray[np.float32]) -> Operation:
    """Fills each row of `out`, one padded head long, with its position's cosines and then its sines."""
    arguments = {"positions": layout.rope_positions, "table": table, "num_pairs": table.shape[1]}
    return Operation(_angles(), {**arguments, "out": out, "head_size": out.shape[1]}, 1, Per.BAND)


def rope_and_store(
    qkv: NDArray[np.float32],
    angles: NDArray[np.float32],
    layout: Layout,
    kv_cache: KvCache,
    norm_weights: NDArray[np.float32] | None,
    epsilon: float,
    norms_values: bool = False,
) -> Operation:
    """Applies QK norm (given `norm_weights`) and RoPE in place, then writes keys and values to the KV cache.

    If `qkv` holds only queries, the cache is left alone.
    """
    arguments = {**kv_cache.arguments(), **layout.arguments(), "qkv": qkv, "angles": angles, "epsilon": epsilon}
    arguments |= {"norm_weights": norm_weights, "true_head_size": kv_cache.head_size}
    arguments |= {"norms_values": norms_values, "qkv_width": qkv.shape[1]}
    return Operation(
        _rope_and_store("fp16" if kv_cache.form.is_integer else kv_cache.form.name),
        arguments,
        kv_cache.num_kv_heads,
        Per.BAND,
    )


@cache
def _angles() -> Any:
    @compile_task(_ANGLE_ARGUMENTS)
    def angles_task(op: Any, task: int, num_rows: int, scratch: int) -> None:
        for row in range(task * BAND_ROWS, min(num_rows, (task + 1) * BAND_ROWS)):
            out = as_floats(op.out + row * op.head_size * 4)
            for i in range(op.num_pairs):
                frequency, factor = as_floats(op.table)[i], as_floats(op.table)[op.num_pairs + i]
                axis = int(as_floats(op.table)[2 * op.num_pairs + i])
                angle = np.float32(as_ints(op.positions)[3 * row + axis]) * frequency
                out[i] = math.cos(angle) * factor
                out[op.head_size // 2 + i] = math.sin(angle) * factor

    return angles_task


@helper
def _norm_and_rope(op: Any, head: int, angles: int, weight_start: int) -> None:
    if op.norm_weights:
        scale = inverse_rms(head, op.head_size, op.true_head_size, op.epsilon)
        for i in range(0, op.head_size, LANES):
            store(head, i, load(head, i) * scale * load(op.norm_weights, weight_start + i))
    half = op.head_size // 2
    for i in range(0, half, LANES):
        x, y, cos, sin = load(head, i), load(head, half + i), load(angles, i), load(angles, half + i)
        store(head, i, x * cos - y * sin)
        store(head, half + i, y * cos + x * sin)


@cache
def _rope_and_store(name: str) -> Any:
    @compile_task(_ARGUMENTS)
    def rope_task(op: Any, task: int, num_rows: int, scratch: int) -> None:
        band, kv_head = divmod(task, op.num_kv_heads)
        group_size, head_stride = op.num_query_heads // op.num_kv_heads, op.head_size * 4
        for row in range(band * BAND_ROWS, min(num_rows, (band + 1) * BAND_ROWS)):
            queries = op.qkv + row * op.qkv_width * 4
            key = queries + (op.num_query_heads + kv_head) * head_stride
            value = key + op.num_kv_heads * head_stride
            angles = op.angles + row * head_stride
            for head in range(kv_head * group_size, (kv_head + 1) * group_size):
                _norm_and_rope(op, queries + head * head_stride, angles, 0)
            if op.qkv_width == op.num_query_heads * op.head_size:
                continue
            _norm_and_rope(op, key, angles, op.head_size)
            index, slot = divmod(as_ints(op.positions)[row], BLOCK_SIZE)
            block_id = as_ints(op.tables)[as_ints(op.table_starts)[row] + index]
            block = op.cache + kv_head * op.head_bytes + block_id * op.block_bytes
            if op.norms_values:
                scale = inverse_rms(value, op.head_size, op.true_head_size, op.epsilon)
                for i in range(0, op.head_size, LANES):
                    store(value, i, load(value, i) * scale)
            if op.is_int8:
                put_key(block, slot, key, op.head_size)
                put_value(block + op.key_bytes, slot, value, op.head_size)
                continue
            for i in range(0, op.head_size, LANES):
                put_cached(name, block, i * BLOCK_SIZE + slot, BLOCK_SIZE, load(key, i))
            if op.key_bytes == op.block_bytes:
                continue
            for i in range(0, op.head_size, LANES):
                within_values = (i // GROUP * BLOCK_SIZE + slot) * GROUP + i % GROUP
                put_cached(name, block + op.key_bytes, within_values, 1, load(value, i))

    return rope_task
