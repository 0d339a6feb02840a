"""The norms: alone, or fused with the addition to the residual stream."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.kernels.cpu.emit import LANES
from headrace.kernels.cpu.formats import GROUP, Inputs, put_inputs
from headrace.kernels.cpu.jit import helper
from headrace.kernels.cpu.program import BAND_ROWS, Operation, Per, compile_task, record
from headrace.kernels.cpu.vectors import filled, if_at_least, lane_numbers, load, multiply_add, store, total

_FIELDS = ("hidden", "update", "update_weight", "weight", "bias", "width", "padded_width", "out")
_ARGUMENTS = record(*_FIELDS, "centers", "keeps", floats=["update_scale", "gain", "epsilon"])


def add_and_norm(
    hidden: NDArray[np.float32],
    update: NDArray[np.float32],
    update_weight: NDArray[np.float32] | None,
    update_scale: float,
    gain: float,
    weight: NDArray[np.float32] | None,
    width: int,
    epsilon: float,
    out: Inputs,
    bias: NDArray[np.float32] | None = None,
    centers: bool = False,
    keeps: bool = False,
) -> Operation:
    """hidden = (hidden + update * update_scale) * gain; then its RMSNorm, packed into `out` for the next matmul.

    With an `update_weight`, `update` first goes through an RMSNorm with that norm weight. With no `weight`, `hidden` is
    packed as it is. `centers` makes the norm a LayerNorm, and with `keeps` its result replaces `hidden` too.
    """
    weights = (None if own is None else _padded(own, hidden) for own in (update_weight, weight, bias))
    arguments = dict(zip(_FIELDS, (hidden, update, *weights, width, hidden.shape[1], out.data), strict=True))
    arguments |= {"update_scale": update_scale, "gain": gain, "epsilon": epsilon, "centers": centers, "keeps": keeps}
    return Operation(_add_and_norm(out.form.name), arguments, 1, Per.BAND)


def rms_norm(
    rows: NDArray[np.float32],
    weight: NDArray[np.float32],
    width: int,
    epsilon: float,
    out: NDArray[np.float32],
    num_parts: int = 1,
) -> Operation:
    """`width` leaves out the padding. Each of a row's parts is normalised by itself."""
    arguments = {"rows": rows, "weight": _padded(weight, rows), "out": out, "epsilon": epsilon, "num_parts": num_parts}
    arguments |= {"width": width // num_parts, "padded_width": rows.shape[1] // num_parts}
    return Operation(_rms_norm(), arguments, 1, Per.BAND)


def _padded(weight: NDArray[np.float32], rows: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.pad(weight, (0, rows.shape[1] - len(weight)))


@helper
def inverse_rms(values: int, padded_width: int, width: int, epsilon: float) -> Any:
    squares = filled(0.0)
    for i in range(0, padded_width, LANES):
        squares = multiply_add(load(values, i), load(values, i), squares)
    return np.float32(1) / np.sqrt(total(squares) / np.float32(width) + epsilon)


@helper
def _center(values: int, padded_width: int, width: int) -> None:
    """Subtracts the mean, and leaves the padding zero."""
    sums = filled(0.0)
    for i in range(0, padded_width, LANES):
        sums = sums + load(values, i)
    mean = total(sums) / np.float32(width)
    for i in range(0, padded_width, LANES):
        store(values, i, if_at_least(lane_numbers() + i, width, 0.0, load(values, i) - mean))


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
                store(hidden, i, multiply_add(change, scale, load(hidden, i)) * op.gain)
            if op.centers:  # Only LayerNorms read such a stream, and none of them sees its mean.
                _center(hidden, op.padded_width, op.width)
            scale = inverse_rms(hidden, op.padded_width, op.width, op.epsilon)
            for i in range(0, op.padded_width, GROUP):
                low, high = load(hidden, i), load(hidden, i + LANES)
                if op.weight:
                    low, high = low * scale * load(op.weight, i), high * scale * load(op.weight, i + LANES)
                if op.bias:
                    low, high = low + load(op.bias, i), high + load(op.bias, i + LANES)
                if op.keeps:
                    store(hidden, i, low)
                    store(hidden, i + LANES, high)
                put_inputs(name, op.out, op.padded_width // GROUP, row, i // GROUP, low, high)

    return norm_task


@cache
def _rms_norm() -> Any:
    @compile_task(record("rows", "weight", "out", "num_parts", "width", "padded_width", floats=["epsilon"]))
    def rms_norm_task(op: Any, task: int, num_rows: int, scratch: int) -> None:
        for part in range(task * BAND_ROWS * op.num_parts, min(num_rows, (task + 1) * BAND_ROWS) * op.num_parts):
            first, weight = part * op.padded_width, op.weight + part % op.num_parts * op.padded_width * 4
            scale = inverse_rms(op.rows + first * 4, op.padded_width, op.width, op.epsilon)
            for i in range(0, op.padded_width, LANES):
                store(op.out, first + i, load(op.rows, first + i) * scale * load(weight, i))

    return rms_norm_task
