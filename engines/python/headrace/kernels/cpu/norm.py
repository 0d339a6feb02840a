"""RMSNorm, fused with the addition to the residual stream."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.kernels.cpu.emit import LANES
from headrace.kernels.cpu.formats import GROUP, Inputs, put_inputs
from headrace.kernels.cpu.jit import helper
from headrace.kernels.cpu.program import BAND_ROWS, Operation, Per, compile_task, record
from headrace.kernels.cpu.vectors import filled, load, multiply_add, store, total

_FIELDS = ("hidden", "update", "update_weight", "weight", "width", "padded_width", "out")
_ARGUMENTS = record(*_FIELDS, floats=["update_scale", "epsilon"])


def add_and_norm(
    hidden: NDArray[np.float32],
    update: NDArray[np.float32],
    update_weight: NDArray[np.float32] | None,
    update_scale: float,
    weight: NDArray[np.float32],
    epsilon: float,
    out: Inputs,
) -> Operation:
    """hidden += update * update_scale; then RMSNorm of `hidden`, packed into `out` for the next matmul.

    With an `update_weight`, `update` first goes through an RMSNorm with that norm weight.
    """

    def padded(weight: NDArray[np.float32] | None) -> Any:
        return None if weight is None else np.pad(weight, (0, hidden.shape[1] - len(weight)))

    values = (hidden, update, padded(update_weight), padded(weight), len(weight), hidden.shape[1], out.data)
    arguments = {**dict(zip(_FIELDS, values, strict=True)), "update_scale": update_scale, "epsilon": epsilon}
    return Operation(_add_and_norm(out.form.name), arguments, 1, Per.BAND)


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
            hidden, update = op.hidden + row * op.padded_width * 4, op.update + row * op.padded_width * 4
            scale = op.update_scale
            if op.update_weight:
                scale *= inverse_rms(update, op.padded_width, op.width, op.epsilon)
            for i in range(0, op.padded_width, LANES):
                change = load(update, i) * load(op.update_weight, i) if op.update_weight else load(update, i)
                store(hidden, i, multiply_add(change, scale, load(hidden, i)))
            scale = inverse_rms(hidden, op.padded_width, op.width, op.epsilon)
            for i in range(0, op.padded_width, GROUP):
                low = load(hidden, i) * scale * load(op.weight, i)
                high = load(hidden, i + LANES) * scale * load(op.weight, i + LANES)
                put_inputs(name, op.out, op.padded_width // GROUP, row, i // GROUP, low, high)

    return norm_task
