"""The row-wise kernels between a layer's matmuls: RMSNorm, RoPE and the gated activation. They compute in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.gpu.launching import launch
from headrace.kernels.gpu.step import GpuStep

_HEADS_AT_ONCE = 8
_GATES_AT_ONCE = 1024


def add_and_norm(hidden: Tensor, update: Tensor, gain: Tensor | None, weight: Tensor | None, epsilon: float) -> Tensor:
    out, (num_rows, size) = torch.empty_like(update), hidden.shape
    sizes = {"SIZE": size, "WIDTH": triton.next_power_of_2(size)}
    launch(_add_and_norm, (num_rows,), hidden, update, gain, weight, out, epsilon, **sizes, num_warps=8)
    return out


def norm(rows: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    out, (num_rows, size) = torch.empty_like(rows), rows.shape
    launch(_norm, (num_rows,), rows, weight, out, epsilon, SIZE=size, WIDTH=triton.next_power_of_2(size), num_warps=8)
    return out


def rope_and_store(
    qkv: Tensor,
    cos_sin: Tensor,
    keys: Tensor,
    values: Tensor,
    step: GpuStep,
    norm_weights: Tensor | None,
    epsilon: float,
    norms_values: bool,
) -> None:
    num_rows, num_heads, size = qkv.shape
    launch(
        _rope_and_store,
        (num_rows, triton.cdiv(num_heads, _HEADS_AT_ONCE)),
        *(qkv, cos_sin, keys, values, step.slots, norm_weights, keys.shape[1], epsilon),
        NUM_QUERY=num_heads - len(keys) - len(values),
        NUM_KEYS=len(keys),
        NUM_HEADS=num_heads,
        HALF=size // 2,
        WIDTH=triton.next_power_of_2(size // 2),
        HEADS=_HEADS_AT_ONCE,
        NORMS_VALUES=norms_values,
    )


def gate(gate_up: Tensor, slope: float, cube: float, limit: float, up_offset: float) -> Tensor:
    num_rows, size = len(gate_up), gate_up.shape[1] // 2
    out, grid = gate_up.new_empty((num_rows, size)), (num_rows, triton.cdiv(size, _GATES_AT_ONCE))
    launch(_gate, grid, gate_up, out, slope, cube, limit, up_offset, SIZE=size, WIDTH=_GATES_AT_ONCE)
    return out


@triton.jit
def _add_and_norm(
    hidden: tl.tensor,
    update: tl.tensor,
    gain: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    dims = tl.arange(0, WIDTH)
    places, is_dim = tl.program_id(0).to(tl.int64) * SIZE + dims, dims < SIZE
    row = tl.load(hidden + places, is_dim, 0.0) + tl.load(update + places, is_dim, 0.0).to(tl.float32)
    if gain is not None:
        row *= tl.load(gain)
    tl.debug_barrier()  # Small rows are held by several warps, which must all have read before one writes.
    tl.store(hidden + places, row, is_dim)
    if weight is not None:
        row = row * tl.rsqrt(tl.sum(row * row, 0) / SIZE + epsilon) * tl.load(weight + dims, is_dim, 0.0)
    tl.store(out + places, row, is_dim)


@triton.jit
def _norm(
    rows: tl.tensor, weight: tl.tensor, out: tl.tensor, epsilon: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    dims = tl.arange(0, WIDTH)
    places, is_dim = tl.program_id(0).to(tl.int64) * SIZE + dims, dims < SIZE
    row = tl.load(rows + places, is_dim, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row, 0) / SIZE + epsilon)
    tl.store(out + places, row * scale * tl.load(weight + dims, is_dim, 0.0), is_dim)


@triton.jit(do_not_specialize=["num_slots"])
def _rope_and_store(
    qkv: tl.tensor,
    cos_sin: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    norm_weights: tl.tensor,
    num_slots: tl.tensor,
    epsilon: tl.tensor,
    NUM_QUERY: tl.constexpr,
    NUM_KEYS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
) -> None:
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)[None, :]
    heads = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    is_query, is_value = heads < NUM_QUERY, heads >= NUM_QUERY + NUM_KEYS
    is_dim = (heads < NUM_HEADS) & (dims < HALF)
    own = qkv + (row * NUM_HEADS + heads) * 2 * HALF + dims
    given_low, given_high = tl.load(own, is_dim, 0.0), tl.load(own + HALF, is_dim, 0.0)
    low, high = given_low.to(tl.float32), given_high.to(tl.float32)
    if norm_weights is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + epsilon)[:, None]
        if NORMS_VALUES:
            given_low, given_high = low * scale, high * scale
        own_weights = norm_weights + tl.where(is_query, 0, 2 * HALF) + dims
        low, high = (
            low * scale * tl.load(own_weights, is_dim, 0.0),
            high * scale * tl.load(own_weights + HALF, is_dim, 0.0),
        )
    cos = tl.load(cos_sin + row * 2 * HALF + dims, dims < HALF, 0.0)
    sin = tl.load(cos_sin + row * 2 * HALF + HALF + dims, dims < HALF, 0.0)
    low, high = low * cos - high * sin, high * cos + low * sin
    slot = tl.where(is_query, -1, tl.load(slots + row))
    is_cached = is_dim & (slot >= 0)
    places = ((heads - tl.where(is_value, NUM_QUERY + NUM_KEYS, NUM_QUERY)).to(tl.int64) * num_slots + slot) * 2 * HALF
    tl.debug_barrier()  # Small tiles are held by several warps, which must all have read before one writes.
    tl.store(own, low, is_dim & is_query)
    tl.store(own + HALF, high, is_dim & is_query)
    tl.store(keys + places + dims, low, is_cached & ~is_value)
    tl.store(keys + places + dims + HALF, high, is_cached & ~is_value)
    tl.store(values + places + dims, given_low, is_cached & is_value)
    tl.store(values + places + dims + HALF, given_high, is_cached & is_value)


@triton.jit
def _gate(
    gate_up: tl.tensor,
    out: tl.tensor,
    slope: tl.tensor,
    cube: tl.tensor,
    limit: tl.tensor,
    up_offset: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, dims = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    first = tl.load(gate_up + row * 2 * SIZE + dims, dims < SIZE, 0.0).to(tl.float32)
    second = tl.load(gate_up + row * 2 * SIZE + SIZE + dims, dims < SIZE, 0.0).to(tl.float32)
    first = tl.where(first > limit, limit, first)
    second = tl.where(second > limit, limit, tl.where(second < -limit, -limit, second)) + up_offset
    tl.store(out + row * SIZE + dims, first * tl.sigmoid(first * (slope + cube * first * first)) * second, dims < SIZE)
