"""Mamba-2's selective scan, with its gate. `layers/mamba.py` has the formula.

It scans token by token, so the bits do not depend on how a prompt is chunked. A task is one head of one chunk. Its
state is a strip, [state dimension][GROUP], for each GROUP of the head's dimensions.
"""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.kernels.cpu.emit import LANES
from headrace.kernels.cpu.formats import GROUP
from headrace.kernels.cpu.memory import allocate, as_floats, as_ints
from headrace.kernels.cpu.program import Operation, Per, compile_task, record
from headrace.kernels.cpu.states import STATE_FIELDS, StateTable
from headrace.kernels.cpu.streams import prefetch
from headrace.kernels.cpu.vectors import filled, load, multiply_add, sigmoid, store

_SIZES = ("num_groups", "num_heads", "state_size", "head_size")
_ARRAYS = ("convolved", "num_channels", "projected", "projected_width", "scalars", "states", "out")
_ARGUMENTS = record(*STATE_FIELDS, *_SIZES, *_ARRAYS, floats=["min_dt", "max_dt"])


def selective_scan(
    convolved: NDArray[np.float32],
    projected: NDArray[np.float32],
    table: StateTable,
    sizes: tuple[int, int, int, int],
    scalars: NDArray[np.float32],
    dt_limits: tuple[float, float],
    out: NDArray[np.float32],
) -> Operation:
    """`convolved` has x, B and C, and `projected` has z and dt behind those. `scalars` are A_log, dt_bias and D.

    `sizes` are the numbers of groups and heads, and the padded sizes of a state and a head. It owns the layer's states.
    """
    states = allocate((table.num_states + 1, *sizes[1:]))
    arrays = convolved, convolved.shape[1], projected, projected.shape[1], scalars, states, out
    values = *table.arguments().values(), *sizes, *arrays, *dt_limits
    return Operation(
        _scan(), dict(zip(_ARGUMENTS.names or (), values, strict=True)), sizes[1], Per.CHUNK, states=states
    )


@cache
def _scan() -> Any:
    @compile_task(_ARGUMENTS)
    def scan_task(op: Any, task: int, num_rows: int, scratch: int) -> None:
        (chunk, head), scalars, width = divmod(task, op.num_heads), as_floats(op.scalars), op.num_heads * op.head_size
        rate, dt_bias, skip = math.exp(scalars[head]), scalars[op.num_heads + head], scalars[2 * op.num_heads + head]
        head_bytes, b_start = op.head_size * op.state_size * 4, head * op.num_groups // op.num_heads * op.state_size
        source = op.states + (as_ints(op.sources)[chunk] * op.num_heads + head) * head_bytes
        for row in range(as_ints(op.first_rows)[chunk], as_ints(op.first_rows)[chunk + 1]):
            target = op.states + (as_ints(op.targets)[row] * op.num_heads + head) * head_bytes
            x, z = (
                op.convolved + row * op.num_channels * 4,
                op.projected + (row * op.projected_width + op.num_channels) * 4,
            )
            b, c = (
                as_floats(x + (width + b_start) * 4),
                as_floats(x + (width + op.num_groups * op.state_size + b_start) * 4),
            )
            dt = as_floats(z)[width + head] + dt_bias
            dt = min(max(dt if dt > 20 else math.log1p(math.exp(dt)), op.min_dt), op.max_dt)
            decay = filled(math.exp(-rate * dt))
            for first in range(0, op.head_size, GROUP):
                own, place = head * op.head_size + first, first * op.state_size
                x_low, x_high = load(x, own) * dt, load(x, own + LANES) * dt
                low, high = load(x, own) * skip, load(x, own + LANES) * skip
                for i in range(op.state_size):
                    prefetch(source + 4 * place + 4096)
                    state_low = multiply_add(x_low, b[i], load(source, place) * decay)
                    state_high = multiply_add(x_high, b[i], load(source, place + LANES) * decay)
                    store(target, place, state_low)
                    store(target, place + LANES, state_high)
                    low, high = multiply_add(state_low, c[i], low), multiply_add(state_high, c[i], high)
                    place += GROUP
                z_low, z_high = load(z, own), load(z, own + LANES)
                store(op.out, row * width + own, low * z_low * sigmoid(z_low))
                store(op.out, row * width + own + LANES, high * z_high * sigmoid(z_high))
            source = target

    return scan_task
