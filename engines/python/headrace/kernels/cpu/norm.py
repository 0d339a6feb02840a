"""Root-mean-square normalisation."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.kernels.cpu.emit import LANES
from headrace.kernels.cpu.formats import GROUP, Format, put_inputs
from headrace.kernels.cpu.jit import helper
from headrace.kernels.cpu.memory import as_ints
from headrace.kernels.cpu.program import BAND_ROWS, Operation, Per, compile_task, record
from headrace.kernels.cpu.vectors import filled, load, multiply_add, store, total

_ARGUMENTS = record("hidden", "delta", "rows", "gain", "width", "padded_width", "out", floats=["epsilon"])


def add_and_norm(
    form: Format,
    hidden: NDArray[np.float32],
    delta: NDArray[np.float32],
    rows: NDArray[np.int32],
    gain: NDArray[Any],
    epsilon: float,
    out: NDArray[np.uint8],
) -> Operation:
    """hidden += delta on the given rows, whose normalised values become the next product's inputs."""
    padded_gain = np.zeros(hidden.shape[1], np.float32)
    padded_gain[: len(gain)] = gain
    arguments = {"hidden": hidden, "delta": delta, "rows": rows, "gain": padded_gain, "epsilon": epsilon, "out": out}
    arguments |= {"width": len(gain), "padded_width": hidden.shape[1]}
    return Operation(_add_and_norm(form.name), arguments, 1, Per.BAND)


@helper
def inverse_rms(values: int, padded_width: int, width: int, epsilon: float) -> Any:
    squares = filled(0.0)
    for i in range(0, padded_width, LANES):
        squares = multiply_add(load(values, i), load(values, i), squares)
    return np.float32(1) / np.sqrt(total(squares) / np.float32(width) + epsilon)


@cache
def _add_and_norm(name: str) -> Any:
    @compile_task(_ARGUMENTS)
    def norm_task(op: Any, task: int, num_rows: int, scratch: int) -> None:
        for row in range(task * BAND_ROWS, min(num_rows, (task + 1) * BAND_ROWS)):
            start = as_ints(op.rows)[row] * op.padded_width * 4
            hidden, delta = op.hidden + start, op.delta + start
            for i in range(0, op.padded_width, LANES):
                store(hidden, i, load(hidden, i) + load(delta, i))
            scale = inverse_rms(hidden, op.padded_width, op.width, op.epsilon)
            for i in range(0, op.padded_width, GROUP):
                low = load(hidden, i) * scale * load(op.gain, i)
                high = load(hidden, i + LANES) * scale * load(op.gain, i + LANES)
                put_inputs(name, op.out, op.padded_width // GROUP, row, i // GROUP, low, high)

    return norm_task
