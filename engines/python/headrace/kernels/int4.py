"""Weights of four bits, on their way to either device's packing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.kernels.bfloat16 import to_float32

RUN = 32
"""The kernels keep a scale and a zero for this many consecutive inputs."""

SPANS = (14.0, 14.4, 14.7, 15.0, 15.3, 15.6, 16.0, 16.4, 16.8)
"""The numbers of steps from a group's least weight to its greatest that quantising tries. Past 15 it clips."""


@dataclass(frozen=True, slots=True, eq=False)
class Int4:
    """A weight is (value - zero) * scale, with the zero and the scale of its output and of its input's group."""

    values: NDArray[np.uint8]  # [outputs, inputs]
    scales: NDArray[np.float16]  # [outputs, groups]
    zeros: NDArray[np.uint8]
    groups: NDArray[Any]  # Of each input. Negative for padding.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __getitem__(self, part: tuple[slice, slice]) -> "Int4":
        rows, columns = part
        return Int4(self.values[part], self.scales[rows], self.zeros[rows], self.groups[columns])

    def in_runs(self) -> tuple["Int4", NDArray[np.int32] | None]:
        """With each group as whole runs; and which input each column then takes, if not its own. Padding takes -1."""
        members = [np.flatnonzero(self.groups == each) for each in np.unique(self.groups[self.groups >= 0])]
        order = np.concatenate([np.pad(each, (0, -len(each) % RUN), constant_values=-1) for each in members])
        groups = self.groups[order[::RUN]]
        values, scales, zeros = self.values, self.scales[:, groups], self.zeros[:, groups]
        runs = np.arange(len(order)) // RUN
        if np.array_equal(order, np.arange(len(self.groups))):
            return Int4(values, scales, zeros, runs), None
        values = values.take(order, axis=1)
        values[:, order < 0] = zeros[:, runs[order < 0]]
        return Int4(values, scales, zeros, runs), order.astype(np.int32)


Weight = NDArray[Any] | Int4
"""[outputs, inputs]"""


def as_floats(weight: Weight) -> NDArray[np.float32]:
    """A copy."""
    if not isinstance(weight, Int4):
        return to_float32(weight).copy()
    steps = np.subtract(weight.values, weight.zeros[:, weight.groups], dtype=np.float32)
    return to_float32(steps * weight.scales[:, weight.groups])


def join_outputs(arrange: Callable[..., NDArray[Any]], *weights: Weight) -> Weight:
    """`arrange` makes one array of several, moving whole rows and padding with zeros."""
    quantized = [each for each in weights if isinstance(each, Int4)]
    if not quantized:
        return arrange(*weights)
    groups = quantized[0].groups
    if len(quantized) < len(weights) or not all(np.array_equal(each.groups, groups) for each in quantized):
        raise ValueError("the native backend does not run projections of one input that are quantised differently")
    values, scales, zeros = (arrange(*(getattr(e, name) for e in quantized)) for name in ("values", "scales", "zeros"))
    return Int4(values, scales, zeros, groups)


def in_order(array: NDArray[Any], order: NDArray[np.int32] | None) -> NDArray[Any]:
    """Other weights for the same inputs, with their columns as `in_runs` has them."""
    return array if order is None else array[:, order] * (order >= 0)


def pad_inputs(pad: Callable[..., NDArray[Any]], weight: Weight) -> Weight:
    """`pad(array, axis)` inserts zeros."""
    if isinstance(weight, Int4):
        return Int4(pad(weight.values, 1), weight.scales, weight.zeros, pad(weight.groups + 1, 0) - 1)
    return pad(weight, 1)
