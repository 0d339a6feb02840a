"""Root-mean-square normalisation, and the bound on logits."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.kernels.cpu.emit import LANES
from headrace.kernels.cpu.formats import GROUP, Inputs, put_inputs
from headrace.kernels.cpu.jit import helper
from headrace.kernels.cpu.program import BAND_ROWS, Operation, Per, compile_task, record
from headrace.kernels.cpu.vectors import capped, filled, load, multiply_add, store, total

_FIELDS = ("hidden", "delta", "delta_gain", "gain", "width", "padded_width", "out")
_ARGUMENTS = record(*_FIELDS, floats=["delta_scale", "epsilon"])


def add_and_norm(
    hidden: NDArray[np.float32],
    delta: NDArray[np.float32],
    delta_gain: NDArray[np.float32] | None,
    delta_scale: float,
    gain: NDArray[np.float32],
    epsilon: float,
    out: Inputs,
) -> Operation:
    """hidden += delta * delta_scale, and its normalised values become the next product's inputs.

    With a `delta_gain`, `delta` is normalised first.
    """

    def padded(gains: NDArray[np.float32] | None) -> Any:
        return None if gains is None else np.pad(gains, (0, hidden.shape[1] - len(gains)))

    values = (hidden, delta, padded(delta_gain), padded(gain), len(gain), hidden.shape[1], out.data)
    arguments = {**dict(zip(_FIELDS, values, strict=True)), "delta_scale": delta_scale, "epsilon": epsilon}
    return Operation(_add_and_norm(out.form.name), arguments, 1, Per.BAND)


def cap_logits(logits: NDArray[np.float32], cap: float) -> Operation:
    return Operation(_cap(), {"logits": logits, "width": logits.shape[1], "cap": cap}, BAND_ROWS, Per.BAND)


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
            hidden, delta = op.hidden + row * op.padded_width * 4, op.delta + row * op.padded_width * 4
            scale = op.delta_scale
            if op.delta_gain:
                scale *= inverse_rms(delta, op.padded_width, op.width, op.epsilon)
            for i in range(0, op.padded_width, LANES):
                change = load(delta, i) * load(op.delta_gain, i) if op.delta_gain else load(delta, i)
                store(hidden, i, multiply_add(change, scale, load(hidden, i)))
            scale = inverse_rms(hidden, op.padded_width, op.width, op.epsilon)
            for i in range(0, op.padded_width, GROUP):
                low = load(hidden, i) * scale * load(op.gain, i)
                high = load(hidden, i + LANES) * scale * load(op.gain, i + LANES)
                put_inputs(name, op.out, op.padded_width // GROUP, row, i // GROUP, low, high)

    return norm_task


@cache
def _cap() -> Any:
    @compile_task(record("logits", "width", floats=["cap"]))
    def cap_task(op: Any, row: int, num_rows: int, scratch: int) -> None:
        for i in range(row * op.width, min(num_rows, row + 1) * op.width, LANES):
            store(op.logits, i, capped(load(op.logits, i), op.cap))

    return cap_task
