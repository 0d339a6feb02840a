"""A short causal convolution of each channel. A state is [the last inputs, oldest first][channel]."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.kernels.cpu.emit import LANES
from headrace.kernels.cpu.memory import allocate, as_ints
from headrace.kernels.cpu.program import Operation, Per, compile_task, record
from headrace.kernels.cpu.states import STATE_FIELDS, StateTable
from headrace.kernels.cpu.vectors import load, multiply_add, sigmoid, store

_FIELDS = ("rows", "row_width", "taps", "bias", "states", "out", "num_channels", "conv_width", "is_gated", "num_tasks")
_TASK_CHANNELS = 512


def convolve(
    rows: NDArray[np.float32],
    table: StateTable,
    weight: NDArray[np.float32],
    bias: NDArray[np.float32] | None,
    is_gated: bool,
    out: NDArray[np.float32],
) -> Operation:
    """SiLU(conv(x)) for rows that begin with x; or, if gated, C * conv(B * x) for rows of B, C and x.

    `weight` is [channel, 1, tap]. The operation owns the layer's states.
    """
    num_channels, _, width = weight.shape
    states, num_tasks = allocate((table.num_states + 1, width - 1, num_channels)), -(-num_channels // _TASK_CHANNELS)
    weights = weight[:, 0].T.copy(), np.zeros(num_channels, np.float32) if bias is None else bias
    values = rows, rows.shape[1], *weights, states, out, num_channels, width, is_gated, num_tasks
    return Operation(
        _convolve(), table.arguments() | dict(zip(_FIELDS, values, strict=True)), num_tasks, Per.CHUNK, states=states
    )


@cache
def _convolve() -> Any:
    @compile_task(record(*STATE_FIELDS, *_FIELDS))
    def convolve_task(op: Any, task: int, num_rows: int, scratch: int) -> None:
        (chunk, part), size, last = divmod(task, op.num_tasks), op.num_channels, op.conv_width - 1
        source = op.states + as_ints(op.sources)[chunk] * last * size * 4
        for row in range(as_ints(op.first_rows)[chunk], as_ints(op.first_rows)[chunk + 1]):
            given, target = op.rows + row * op.row_width * 4, op.states + as_ints(op.targets)[row] * last * size * 4
            for i in range(part * _TASK_CHANNELS, min(size, (part + 1) * _TASK_CHANNELS), LANES):
                newer = load(given, i) * load(given, 2 * size + i) if op.is_gated else load(given, i)
                total = multiply_add(newer, load(op.taps, last * size + i), load(op.bias, i))
                for age in range(last):
                    place = (last - 1 - age) * size + i
                    older = load(source, place)
                    store(target, place, newer)
                    total, newer = multiply_add(older, load(op.taps, place), total), older
                store(op.out, row * size + i, total * (load(given, size + i) if op.is_gated else sigmoid(total)))
            source = target

    return convolve_task
