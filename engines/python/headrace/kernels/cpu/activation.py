"""Packs rows of float32 for a matmul, on the way through an activation or none."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.kernels.cpu.emit import LANES
from headrace.kernels.cpu.experts import rows_of_task
from headrace.kernels.cpu.formats import GROUP, Inputs, put_inputs
from headrace.kernels.cpu.jit import helper
from headrace.kernels.cpu.program import Operation, Per, compile_task, record
from headrace.kernels.cpu.vectors import exp, filled, if_at_least, load, maximum, multiply_add

ACTIVATION_FIELDS = ("slope", "cube", "limit", "up_offset", "is_exact_gelu")
_ARGUMENTS = record("rows", "up", "is_squared_relu", "spans", "out", "num_groups", floats=ACTIVATION_FIELDS)


def activation_arguments(activation: tuple[float, ...] | None) -> dict[str, float]:
    """From a `layers.mlp.Activation`."""
    return dict(zip(ACTIVATION_FIELDS, activation or (0, 0, 0, 0, 0), strict=True))


def pack_rows(
    rows: NDArray[np.float32],
    out: Inputs,
    spans: NDArray[np.int64] | None = None,
    up: NDArray[np.float32] | None = None,
    activation: tuple[float, ...] | None = None,
    is_squared_relu: bool = False,
) -> Operation:
    """With `up`, the rows are the activation's gate. With `spans`, they are expert slots."""
    arguments = {"rows": rows, "up": up, "is_squared_relu": is_squared_relu, "spans": spans, "out": out.data}
    numbers = {"num_groups": out.num_groups, **activation_arguments(activation)}
    return Operation(_pack_rows(out.form.name), arguments | numbers, 1, Per.BAND if spans is None else Per.EXPERT)


@helper
def activated(op: Any, gate: Any, up: Any) -> Any:
    """The comparisons let a NaN through."""
    if op.is_exact_gelu:
        return _gelu(gate) * up
    gate = if_at_least(gate, op.limit, op.limit, gate)
    up = if_at_least(up, op.limit, op.limit, if_at_least(-op.limit, up, -op.limit, up))
    return gate / (1.0 + exp(gate * (gate * gate * -op.cube - op.slope))) * (up + op.up_offset)


@helper
def _gelu(x: Any) -> Any:
    """By formula 26.2.17 of Abramowitz and Stegun for the normal distribution's tail, whose error is below 1e-7."""
    size = maximum(0.0 - x, x)
    t = 1.0 / multiply_add(size, 0.2316419, 1.0)
    series = filled(1.330274429)
    for coefficient in (-1.821255978, 1.781477937, -0.356563782, 0.319381530):
        series = multiply_add(series, t, coefficient)
    return maximum(0.0, x) - size * series * t * exp(multiply_add(x * x, -0.5, -0.918938533))  # ln(1 / sqrt(2 pi))


@helper
def _value(op: Any, index: int) -> Any:
    value = load(op.rows, index)
    if op.is_squared_relu:
        return if_at_least(0.0, value, 0.0, value * value)
    return activated(op, value, load(op.up, index)) if op.up else value


@cache
def _pack_rows(name: str) -> Any:
    @compile_task(_ARGUMENTS)
    def pack_task(op: Any, task: int, num_rows: int, scratch: int) -> None:
        first, end = rows_of_task(op.spans, task, num_rows)
        for row in range(first, end):
            for group in range(op.num_groups):
                index = (row * op.num_groups + group) * GROUP
                put_inputs(name, op.out, op.num_groups, row, group, _value(op, index), _value(op, index + LANES))

    return pack_task
