"""The gated delta rule, with its convolution before and its gated norm after. `layers/delta_net.py` has the formula.

It scans token by token, so the bits do not depend on how a prompt is chunked. A task is one key head of one chunk,
with the value heads that share it. A state is [key head][the convolution's last inputs, then a strip for each GROUP
value dimensions]. A strip is [key dimension][GROUP], small enough to stay in L1 while a tile of tokens passes over it.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.kernels.cpu.emit import LANES
from headrace.kernels.cpu.formats import GROUP, Inputs, put_inputs
from headrace.kernels.cpu.jit import helper
from headrace.kernels.cpu.memory import allocate, as_floats, as_ints, round_up
from headrace.kernels.cpu.norm import inverse_rms
from headrace.kernels.cpu.program import Operation, Per, compile_task, record
from headrace.kernels.cpu.states import STATE_FIELDS, StateTable
from headrace.kernels.cpu.streams import LINE_BYTES, prefetch
from headrace.kernels.cpu.vectors import filled, load, multiply_add, sigmoid, store

_SIZES = ("num_key_heads", "group_size", "key_size", "value_size", "true_value_size", "conv_width", "num_channels")
_ARRAYS = ("qkvz", "qkvz_width", "ba", "ba_width", "conv", "decay", "norm_weight", "states", "head_bytes", "out")
_ARGUMENTS = record(*STATE_FIELDS, *_SIZES, *_ARRAYS, floats=["query_scale", "epsilon"])
_TILE_ROWS = 16
_L2_EPSILON = np.float32(1e-6)


class Shape(NamedTuple):
    num_key_heads: int
    num_value_heads: int
    key_size: int
    value_size: int
    conv_width: int


def delta_rule(
    qkvz: NDArray[np.float32],
    ba: NDArray[np.float32],
    table: StateTable,
    shape: Shape,
    weights: Sequence[NDArray[np.float32]],
    epsilon: float,
    out: Inputs,
) -> Operation:
    """`weights` are the convolution's, A_log with dt_bias, and the norm's. The operation owns the layer's states."""
    (conv, decay, norm_weight), group_size = weights, shape.num_value_heads // shape.num_key_heads
    key_size, value_size = round_up(shape.key_size, GROUP), round_up(shape.value_size, GROUP)
    num_channels = 2 * key_size + group_size * value_size  # Of one key head.
    head_floats = (shape.conv_width - 1) * num_channels + group_size * value_size * key_size
    states = allocate((table.num_states + 1, shape.num_key_heads, head_floats))
    by_head = np.split(conv[:, 0], [shape.num_key_heads * key_size, 2 * shape.num_key_heads * key_size])
    taps = np.hstack([part.reshape(shape.num_key_heads, -1, shape.conv_width) for part in by_head]).transpose(0, 2, 1)
    sizes = shape.num_key_heads, group_size, key_size, value_size, shape.value_size, shape.conv_width, num_channels
    arrays = qkvz, qkvz.shape[1], ba, ba.shape[1], taps.copy(), decay, norm_weight, states, 4 * head_floats, out.data
    values = *table.arguments().values(), *sizes, *arrays, shape.key_size**-0.5, epsilon
    arguments = dict(zip(_ARGUMENTS.names or (), values, strict=True))
    scratch_bytes = 4 * _TILE_ROWS * (num_channels + 2)
    return Operation(
        _delta_rule(out.form.name), arguments, shape.num_key_heads, Per.CHUNK, scratch_bytes, states=states
    )


@cache
def _delta_rule(out_format: str) -> Any:
    @compile_task(_ARGUMENTS)
    def delta_rule_task(op: Any, task: int, num_rows: int, scratch: int) -> None:
        """Scratch has a tile's queries, keys and values. Outputs take the place of the values."""
        chunk, key_head = divmod(task, op.num_key_heads)
        first, end, targets = as_ints(op.first_rows)[chunk], as_ints(op.first_rows)[chunk + 1], as_ints(op.targets)
        source = op.states + (as_ints(op.sources)[chunk] * op.num_key_heads + key_head) * op.head_bytes
        groups_per_head, row_bytes = op.value_size // GROUP, 4 * op.num_channels
        while first < end:
            count = 1
            while count < _TILE_ROWS and first + count < end and targets[first + count] == targets[first]:
                count += 1
            target = op.states + (targets[first] * op.num_key_heads + key_head) * op.head_bytes
            for t in range(count):
                _convolve(op, first + t, key_head, target if t else source, target, scratch + t * row_bytes)
            for member in range(op.group_size):
                head = key_head * op.group_size + member
                _set_gates(op, first, count, head, scratch + _TILE_ROWS * row_bytes)
                for strip in range(member * groups_per_head, (member + 1) * groups_per_head):
                    place = (op.conv_width - 1) * row_bytes + strip * op.key_size * GROUP * 4
                    _scan(op, source + place, target + place, scratch, count, 2 * op.key_size + strip * GROUP)
                for t in range(count):
                    outputs = scratch + t * row_bytes + 4 * (2 * op.key_size + member * op.value_size)
                    scale = inverse_rms(outputs, op.value_size, op.true_value_size, op.epsilon)
                    z_start = (first + t) * op.qkvz_width + op.num_key_heads * op.num_channels + head * op.value_size
                    for i in range(0, op.value_size, GROUP):
                        low = _gated(op, outputs, scale, z_start, i)
                        high = _gated(op, outputs, scale, z_start, i + LANES)
                        num_groups, group = op.num_key_heads * op.group_size * groups_per_head, head * groups_per_head
                        put_inputs(out_format, op.out, num_groups, first + t, group + i // GROUP, low, high)
            first, source = first + count, target

    return delta_rule_task


@helper
def _convolve(op: Any, row: int, key_head: int, source: int, target: int, out: int) -> None:
    """One token's query, key and values for a key head, after the convolution, SiLU and L2 normalisation."""
    num_channels, last = op.num_channels, op.conv_width - 1
    taps = op.conv + 4 * key_head * op.conv_width * num_channels
    for part in range(3):
        width = op.key_size if part < 2 else op.group_size * op.value_size
        inputs = op.qkvz + 4 * (row * op.qkvz_width + part * op.num_key_heads * op.key_size + key_head * width)
        for i in range(0, width, LANES):
            prefetch(inputs + 4 * (2 * op.qkvz_width + i))  # Rows lie too far apart for the CPU to foresee.
            channel, newer = part * op.key_size + i, load(inputs, i)
            total = newer * load(taps, last * num_channels + channel)
            for age in range(last):
                place = (last - 1 - age) * num_channels + channel
                older = load(source, place)
                store(target, place, newer)
                total, newer = multiply_add(older, load(taps, place), total), older
            store(out, channel, total * sigmoid(total))
        if part < 2:
            head = out + 4 * part * op.key_size
            scale = inverse_rms(head, op.key_size, 1, _L2_EPSILON) * (np.float32(1) if part else op.query_scale)
            for i in range(0, op.key_size, LANES):
                store(head, i, load(head, i) * scale)


@helper
def _set_gates(op: Any, first_row: int, count: int, head: int, out: int) -> None:
    """For each token, the factor by which the state decays, and beta."""
    num_heads, one = op.num_key_heads * op.group_size, np.float32(1)
    rate, dt_bias = math.exp(as_floats(op.decay)[head]), as_floats(op.decay)[num_heads + head]
    for t in range(count):
        ba = as_floats(op.ba + 4 * (first_row + t) * op.ba_width)
        a = ba[num_heads + head] + dt_bias
        as_floats(out)[2 * t] = math.exp(-rate * (a if a > 20 else math.log1p(math.exp(a))))
        as_floats(out)[2 * t + 1] = one / (one + math.exp(-ba[head]))


@helper
def _scan(op: Any, source: int, target: int, tile: int, count: int, value_start: int) -> None:
    """One pass for each token decays and updates a strip, and multiplies it by the query and by the next key."""
    row_bytes, strip_bytes = 4 * op.num_channels, op.key_size * GROUP * 4
    gates, key = as_floats(tile + _TILE_ROWS * row_bytes), as_floats(tile + 4 * op.key_size)
    ahead, quarter = source + strip_bytes, strip_bytes // 4  # The next strip is prefetched as four streams.
    low, high = filled(0.0), filled(0.0)
    for i in range(op.key_size):
        prefetch(ahead + i % 4 * quarter + i // 4 * LINE_BYTES)
        low = multiply_add(load(source, i * GROUP), key[i], low)
        high = multiply_add(load(source, i * GROUP + LANES), key[i], high)
    for t in range(count):
        row, decay, beta = tile + t * row_bytes, filled(gates[2 * t]), gates[2 * t + 1]
        query, next_key = as_floats(row), as_floats(tile + min(t + 1, count - 1) * row_bytes + 4 * op.key_size)
        delta_low = (load(row, value_start) - low * decay) * beta
        delta_high = (load(row, value_start + LANES) - high * decay) * beta
        low, high, out_low, out_high = filled(0.0), filled(0.0), filled(0.0), filled(0.0)
        for i in range(op.key_size):
            if t == 0:
                prefetch(ahead + i % 4 * quarter + (op.key_size + i) // 4 * LINE_BYTES)
            state_low = multiply_add(delta_low, key[i], load(source, i * GROUP) * decay)
            state_high = multiply_add(delta_high, key[i], load(source, i * GROUP + LANES) * decay)
            store(target, i * GROUP, state_low)
            store(target, i * GROUP + LANES, state_high)
            out_low, out_high = multiply_add(state_low, query[i], out_low), multiply_add(state_high, query[i], out_high)
            low, high = multiply_add(state_low, next_key[i], low), multiply_add(state_high, next_key[i], high)
        store(row, value_start, out_low)
        store(row, value_start + LANES, out_high)
        source, key = target, next_key


@helper
def _gated(op: Any, outputs: int, scale: Any, z_start: int, i: int) -> Any:
    prefetch(op.qkvz + 4 * (z_start + 4 * op.qkvz_width + i))
    z = load(op.qkvz, z_start + i)
    return load(outputs, i) * scale * load(op.norm_weight, i) * (z * sigmoid(z))
