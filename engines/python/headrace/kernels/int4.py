"""Unpacked int4 weights: the form between a checkpoint and the CPU's or the GPU's packing."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.kernels.bfloat16 import to_float32

RUN = 32
"""A run is this many consecutive inputs with one scale and zero point: the kernels' quantisation group."""

SPANS = (14.0, 14.4, 14.7, 15.0, 15.3, 15.6, 16.0, 16.4, 16.8)
"""The quantiser tries these numbers of levels between a group's minimum and maximum. Above 15, outliers are clipped."""

FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
"""What each nibble of MXFP4 stands for, doubled to make it whole."""


@dataclass(frozen=True, slots=True, eq=False)
class Int4:
    """A weight is (value - zero) * scale. Each output has a zero point and a scale for each group of inputs."""

    values: NDArray[np.uint8]  # [outputs, inputs]
    scales: NDArray[np.float16]  # [outputs, groups]
    zeros: NDArray[np.uint8]
    groups: NDArray[Any]  # Each input's group, like GPTQ's g_idx. Negative for padding.
    is_fp4: bool = False  # If so, a weight is FP4_LEVELS[value] * scale, and every zero point is 0.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __getitem__(self, part: tuple[slice, slice]) -> "Int4":
        rows, columns = part
        return Int4(self.values[part], self.scales[rows], self.zeros[rows], self.groups[columns], self.is_fp4)

    def in_runs(self) -> tuple["Int4", NDArray[np.int32] | None]:
        """Sorts and pads each group into whole runs. Also returns each column's input (-1 for padding), if permuted."""
        members = [np.flatnonzero(self.groups == group) for group in np.unique(self.groups[self.groups >= 0])]
        order = np.concatenate([np.pad(member, (0, -len(member) % RUN), constant_values=-1) for member in members])
        groups = self.groups[order[::RUN]]
        values, scales, zeros = self.values, self.scales[:, groups], self.zeros[:, groups]
        runs = np.arange(len(order)) // RUN
        if np.array_equal(order, np.arange(len(self.groups))):
            return Int4(values, scales, zeros, runs, self.is_fp4), None
        values = values.take(order, axis=1)
        values[:, order < 0] = zeros[:, runs[order < 0]]
        return Int4(values, scales, zeros, runs, self.is_fp4), order.astype(np.int32)


Weight = NDArray[Any] | Int4
"""[outputs, inputs]"""


def as_floats(weight: Weight) -> NDArray[np.float32]:
    """Dequantises or converts to float32, always into a new array."""
    if not isinstance(weight, Int4):
        return to_float32(weight).copy()
    levels = np.array(FP4_LEVELS)[weight.values] if weight.is_fp4 else weight.values
    steps = np.subtract(levels, weight.zeros[:, weight.groups], dtype=np.float32)
    return to_float32(steps * weight.scales[:, weight.groups])


def join_outputs(arrange: Callable[..., NDArray[Any]], *weights: Weight) -> Weight:
    """Fuses projections of one input. `arrange` joins arrays, and may only move whole rows and pad with zeros."""
    quantized = [weight for weight in weights if isinstance(weight, Int4)]
    if not quantized:
        return arrange(*weights)
    groups = quantized[0].groups
    if len(quantized) < len(weights) or not all(np.array_equal(weight.groups, groups) for weight in quantized):
        raise ValueError("the native backend does not run projections of one input that are quantised differently")
    values, scales, zeros = (arrange(*(getattr(e, name) for e in quantized)) for name in ("values", "scales", "zeros"))
    return Int4(values, scales, zeros, groups, quantized[0].is_fp4)


def in_order(array: NDArray[Any], order: NDArray[np.int32] | None) -> NDArray[Any]:
    """Permutes the columns of a matrix with the same inputs, such as LoRA's A, by the `order` from `in_runs`."""
    return array if order is None else array[:, order] * (order >= 0)


def pad_inputs(pad: Callable[..., NDArray[Any]], weight: Weight) -> Weight:
    """`pad(array, axis)` inserts zeros."""
    if isinstance(weight, Int4):
        return replace(weight, values=pad(weight.values, 1), groups=pad(weight.groups + 1, 0) - 1)
    return pad(weight, 1)
