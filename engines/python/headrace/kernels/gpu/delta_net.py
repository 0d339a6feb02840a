"""The gated delta rule, with its gated norm. `plain.py` says what each computes.

A program scans one chunk token by token, with its part of the state in registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.gpu.launching import launch
from headrace.kernels.gpu.step import GpuStep

_VALUES_AT_ONCE = 32  # A state's columns are independent, and narrow strips make more programs.


def delta_rule(qkv: Tensor, ba: Tensor, decay: Tensor, states: Tensor, step: GpuStep) -> Tensor:
    _, num_heads, key_size, value_size = states.shape
    out = qkv.new_empty((len(qkv), num_heads, value_size), dtype=torch.float32)
    launch(
        _delta_rule,
        (len(step.batch), num_heads, triton.cdiv(value_size, _VALUES_AT_ONCE)),
        *(qkv, ba, decay, states, out, step.first_rows, step.state_ids, step.saved_state_ids),
        NUM_KEY_HEADS=(qkv.shape[1] - num_heads * value_size) // (2 * key_size),
        NUM_HEADS=num_heads,
        KEY_SIZE=key_size,
        KEY_WIDTH=triton.next_power_of_2(key_size),
        VALUE_SIZE=value_size,
        VALUES=_VALUES_AT_ONCE,
        num_warps=2,
    )
    return out


def gated_norm(heads: Tensor, gate: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    num_rows, num_heads, size = heads.shape
    out = gate.new_empty((num_rows, num_heads * size))
    sizes = {"SIZE": size, "WIDTH": triton.next_power_of_2(size)}
    launch(_gated_norm, (num_rows, num_heads), heads, gate, weight, out, gate.stride(0), epsilon, **sizes, num_warps=1)
    return out


@triton.jit
def _delta_rule(
    qkv: tl.tensor,
    ba: tl.tensor,
    decay: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    first_rows: tl.tensor,
    state_ids: tl.tensor,
    saved_state_ids: tl.tensor,
    NUM_KEY_HEADS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    chunk, head = tl.program_id(0), tl.program_id(1)
    key_dims, value_dims = tl.arange(0, KEY_WIDTH), tl.program_id(2) * VALUES + tl.arange(0, VALUES)
    is_key, is_value = key_dims < KEY_SIZE, value_dims < VALUE_SIZE
    places = (head * KEY_SIZE + key_dims[:, None]) * VALUE_SIZE + value_dims[None, :]
    is_place, state_size = is_key[:, None] & is_value[None, :], NUM_HEADS * KEY_SIZE * VALUE_SIZE
    sources = tl.load(state_ids + chunk) * state_size + places  # Negative for NOWHERE.
    state = tl.load(states + sources, is_place & (sources >= 0), 0.0)
    tl.debug_barrier()  # Every warp must have read the state before one overwrites it.
    rate, dt_bias = tl.exp(tl.load(decay + head)), tl.load(decay + NUM_HEADS + head)
    num_key_dims, own_dims = NUM_KEY_HEADS * KEY_SIZE, head // (NUM_HEADS // NUM_KEY_HEADS) * KEY_SIZE + key_dims
    for row in range(tl.load(first_rows + chunk), tl.load(first_rows + chunk + 1)):
        given = qkv + row * (2 * num_key_dims + NUM_HEADS * VALUE_SIZE)
        query = tl.load(given + own_dims, is_key, 0.0).to(tl.float32)
        key = tl.load(given + num_key_dims + own_dims, is_key, 0.0).to(tl.float32)
        value = tl.load(given + 2 * num_key_dims + head * VALUE_SIZE + value_dims, is_value, 0.0).to(tl.float32)
        query *= tl.rsqrt((tl.sum(query * query, 0) + 1e-6) * KEY_SIZE)
        key *= tl.rsqrt(tl.sum(key * key, 0) + 1e-6)
        beta = tl.sigmoid(tl.load(ba + row * 2 * NUM_HEADS + head).to(tl.float32))
        a = tl.load(ba + row * 2 * NUM_HEADS + NUM_HEADS + head).to(tl.float32) + dt_bias
        state *= tl.exp(-rate * (tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))))
        state += key[:, None] * ((value - tl.sum(state * key[:, None], 0)) * beta)[None, :]
        tl.store(out + (row * NUM_HEADS + head) * VALUE_SIZE + value_dims, tl.sum(state * query[:, None], 0), is_value)
        saved_id = tl.load(saved_state_ids + row)
        if saved_id >= 0:
            tl.store(states + saved_id * state_size + places, state, is_place)


@triton.jit
def _gated_norm(
    heads: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    gate_stride: tl.tensor,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, head, dims = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, WIDTH)
    places, is_dim = (row * tl.num_programs(1) + head) * SIZE + dims, dims < SIZE
    given = tl.load(heads + places, is_dim, 0.0)
    z = tl.load(gate + row * gate_stride + head * SIZE + dims, is_dim, 0.0).to(tl.float32)
    normed = given * tl.rsqrt(tl.sum(given * given, 0) / SIZE + epsilon) * tl.load(weight + dims, is_dim, 0.0)
    tl.store(out + places, normed * z * tl.sigmoid(z), is_dim)
