"""A short causal convolution. A program takes some channels of one chunk, token by token."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.gpu.launching import launch
from headrace.kernels.gpu.step import GpuStep

_CHANNELS_AT_ONCE = 256


def convolve(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, step: GpuStep, applies_silu: bool
) -> Tensor:
    (num_rows, num_channels), width = inputs.shape, weight.shape[1]
    out = inputs.new_empty((num_rows, num_channels))
    launch(
        _convolve,
        (len(step.batch), triton.cdiv(num_channels, _CHANNELS_AT_ONCE)),
        *(inputs, weight, bias, states, out, step.positions, step.first_rows, step.state_ids, step.saved_state_ids),
        inputs.stride(0),
        NUM_CHANNELS=num_channels,
        CHANNELS=_CHANNELS_AT_ONCE,
        WIDTH=width,
        APPLIES_SILU=applies_silu,
        TAPS=triton.next_power_of_2(width),
    )
    return out


@triton.jit
def _convolve(
    inputs: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    first_rows: tl.tensor,
    state_ids: tl.tensor,
    saved_state_ids: tl.tensor,
    row_stride: tl.tensor,
    NUM_CHANNELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    APPLIES_SILU: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    chunk, channels = tl.program_id(0), tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    taps, is_channel = tl.arange(0, TAPS)[:, None], channels < NUM_CHANNELS
    places, is_place = taps * NUM_CHANNELS + channels[None, :], (taps < WIDTH) & is_channel[None, :]
    sources = tl.load(state_ids + chunk) * WIDTH * NUM_CHANNELS + places  # Negative for NOWHERE.
    ring = tl.load(states + sources, is_place & (sources >= 0), 0.0)
    tl.debug_barrier()  # Every warp must have read the state before one overwrites it.
    for row in range(tl.load(first_rows + chunk), tl.load(first_rows + chunk + 1)):
        newest = tl.load(positions + row) % WIDTH
        given = tl.load(inputs + row * row_stride + channels, is_channel, 0.0).to(tl.float32)
        ring = tl.where(taps == newest, given[None, :], ring)
        weights = tl.load(weight + channels[None, :] * WIDTH + (taps + WIDTH - 1 - newest) % WIDTH, is_place, 0.0)
        total = tl.sum(ring * weights, 0)
        if bias is not None:
            total += tl.load(bias + channels, is_channel, 0.0)
        if APPLIES_SILU:
            total *= tl.sigmoid(total)
        tl.store(out + row * NUM_CHANNELS + channels, total, is_channel)
        saved_id = tl.load(saved_state_ids + row)
        if saved_id >= 0:
            tl.store(states + saved_id * WIDTH * NUM_CHANNELS + places, ring, is_place)
