"""Mamba-2's selective scan. A program scans one chunk token by token, with its part of a state in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.gpu.launching import launch
from headrace.kernels.gpu.step import GpuStep

_DIMS_AT_ONCE = 32


def selective_scan(
    convolved: Tensor, z_dt: Tensor, scalars: Tensor, states: Tensor, step: GpuStep, min_dt: float, max_dt: float
) -> Tensor:
    _, num_heads, state_size, head_size = states.shape
    out = convolved.new_empty((len(convolved), num_heads, head_size), dtype=torch.float32)
    launch(
        _selective_scan,
        (len(step.batch), num_heads, triton.cdiv(head_size, _DIMS_AT_ONCE)),
        *(convolved, z_dt, scalars, states, out, step.first_rows, step.state_ids, step.saved_state_ids),
        *(z_dt.stride(0), float(min_dt), float(max_dt)),
        NUM_GROUPS=(convolved.shape[1] - num_heads * head_size) // (2 * state_size),
        NUM_HEADS=num_heads,
        STATE_SIZE=state_size,
        STATE_WIDTH=triton.next_power_of_2(state_size),
        HEAD_SIZE=head_size,
        DIMS=_DIMS_AT_ONCE,
        num_warps=2,
    )
    return out


@triton.jit
def _selective_scan(
    convolved: tl.tensor,
    z_dt: tl.tensor,
    scalars: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    first_rows: tl.tensor,
    state_ids: tl.tensor,
    saved_state_ids: tl.tensor,
    z_stride: tl.tensor,
    min_dt: tl.tensor,
    max_dt: tl.tensor,
    NUM_GROUPS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    STATE_SIZE: tl.constexpr,
    STATE_WIDTH: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    chunk, head = tl.program_id(0), tl.program_id(1)
    entries, dims = tl.arange(0, STATE_WIDTH), tl.program_id(2) * DIMS + tl.arange(0, DIMS)
    is_entry, is_dim, width = entries < STATE_SIZE, dims < HEAD_SIZE, NUM_HEADS * HEAD_SIZE
    places = (head * STATE_SIZE + entries[:, None]) * HEAD_SIZE + dims[None, :]
    is_place = is_entry[:, None] & is_dim[None, :]
    sources = tl.load(state_ids + chunk) * width * STATE_SIZE + places  # Negative for NOWHERE.
    state = tl.load(states + sources, is_place & (sources >= 0), 0.0)
    tl.debug_barrier()  # Every warp must have read the state before one overwrites it.
    rate, dt_bias = tl.exp(tl.load(scalars + head)), tl.load(scalars + NUM_HEADS + head)
    skip, own = tl.load(scalars + 2 * NUM_HEADS + head), head * HEAD_SIZE + dims
    own_b = width + head // (NUM_HEADS // NUM_GROUPS) * STATE_SIZE + entries
    for row in range(tl.load(first_rows + chunk), tl.load(first_rows + chunk + 1)):
        given = convolved + row * (width + 2 * NUM_GROUPS * STATE_SIZE)
        x, b = tl.load(given + own, is_dim, 0.0).to(tl.float32), tl.load(given + own_b, is_entry, 0.0).to(tl.float32)
        c = tl.load(given + own_b + NUM_GROUPS * STATE_SIZE, is_entry, 0.0).to(tl.float32)
        z = tl.load(z_dt + row * z_stride + own, is_dim, 0.0).to(tl.float32)
        dt = tl.load(z_dt + row * z_stride + width + head).to(tl.float32) + dt_bias
        dt = tl.minimum(tl.maximum(tl.maximum(dt, 0.0) + tl.log(1 + tl.exp(-tl.abs(dt))), min_dt), max_dt)
        state = state * tl.exp(-rate * dt) + b[:, None] * (x * dt)[None, :]
        tl.store(out + row * width + own, (tl.sum(state * c[:, None], 0) + skip * x) * z * tl.sigmoid(z), is_dim)
        saved_id = tl.load(saved_state_ids + row)
        if saved_id >= 0:
            tl.store(states + saved_id * width * STATE_SIZE + places, state, is_place)
