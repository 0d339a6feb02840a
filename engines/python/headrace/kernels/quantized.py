"""Unpacked quantised weights: the form between a checkpoint and the CPU's or the GPU's packing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from headrace.kernels.bfloat16 import to_float32

RUN = 32
"""The kernels take this many consecutive inputs at once. Most schemes have one scale for them."""

SUPERBLOCK = 256
"""In a nested scheme, this many consecutive inputs share the float16 factor of their small integer scales."""

SPANS = (14.0, 14.4, 14.7, 15.0, 15.3, 15.6, 16.0, 16.4, 16.8)
"""The quantiser tries these numbers of levels between a group's minimum and maximum. Above 15, outliers are clipped."""

FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
"""What each nibble of FP4 (E2M1) stands for, doubled to make it whole."""


@dataclass(frozen=True, slots=True)
class Scheme:
    """A weight is level * scale - minimum. Its level is `table[value]`, or else value - zero."""

    name: str
    bits: Literal[4, 5, 6, 8]
    zero: int = 0
    table: tuple[int, ...] = ()
    run: Literal[16, 32] = 32  # Inputs for each scale.
    scales: Literal["float16", "float32", "nested"] = "float16"
    has_zero_points: bool = False  # In place of `zero`, one for each scale.
    has_minimums: bool = False
    is_fp8: bool = False  # The value is an E4M3 float, which is its own level.

    @property
    def levels(self) -> NDArray[np.float32]:
        if self.is_fp8:
            return E4M3
        return np.array(self.table or np.arange(1 << self.bits) - self.zero, np.float32)


def _e4m3_values() -> NDArray[np.float32]:
    exponents, mantissas = np.divmod(np.arange(128), 8)
    sizes = np.where(exponents, 8 + mantissas, 2 * mantissas) * 2.0 ** (exponents - 10)
    sizes[-1] = np.nan
    return np.concatenate([sizes, -sizes]).astype(np.float32)


E4M3 = _e4m3_values()
INT4 = Scheme("int4", 4, has_zero_points=True)
INT8 = Scheme("int8", 8, zero=128)
MXFP4 = Scheme("mxfp4", 4, table=FP4_LEVELS)
NVFP4 = Scheme("nvfp4", 4, table=FP4_LEVELS, run=16, scales="float32")
FP8 = Scheme("fp8", 8, scales="float32", is_fp8=True)
_ANY_INTEGERS = Scheme("mixed", 8, zero=128, run=16, scales="float32", has_minimums=True)
_BY_ROW = ("values", "scales", "zeros", "minimums", "scale_factors", "minimum_factors")


@dataclass(frozen=True, slots=True, eq=False)
class Quantized:
    """All but `values` and `groups` are [outputs, groups]."""

    scheme: Scheme
    values: NDArray[np.uint8]  # [outputs, inputs]
    groups: NDArray[Any]  # Each input's group, like GPTQ's g_idx. Negative for padding.
    scales: NDArray[Any]
    zeros: NDArray[np.uint8] | None = None
    minimums: NDArray[Any] | None = None
    scale_factors: NDArray[np.float16] | None = None  # In a nested scheme, what `scales` are multiples of.
    minimum_factors: NDArray[np.float16] | None = None

    @classmethod
    def in_groups(
        cls, scheme: Scheme, values: NDArray[Any], scales: NDArray[Any], size: int = 0, **more: Any
    ) -> "Quantized":
        """Whose groups are `size` consecutive inputs, or else the scheme's run."""
        return cls(scheme, values, np.arange(values.shape[1]) // (size or scheme.run), scales, **more)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __getitem__(self, part: tuple[Any, Any]) -> "Quantized":
        rows, columns = part
        own = self._changed(lambda array: array[rows], _BY_ROW)
        return replace(own, values=own.values[:, columns], groups=self.groups[columns])

    def flattened(self) -> "Quantized":
        """With a nested scheme's scales and minimums multiplied out, which float32 holds exactly."""
        if self.scale_factors is None:
            return self
        scales = self.scales * to_float32(self.scale_factors)
        minimums = None if self.minimums is None else self.minimums * np.asarray(self.minimum_factors, np.float32)
        scheme = replace(self.scheme, name=f"{self.scheme.name}_flat", scales="float32")
        return Quantized(scheme, self.values, self.groups, scales, self.zeros, minimums)

    def transposed(self) -> "Quantized":
        """For FP8, whose scales are for blocks of whole runs in both directions."""
        by_run = self.scales[::RUN]
        if not (self.scheme.is_fp8 and np.array_equal(by_run.repeat(RUN, 0)[: len(self.values)], self.scales)):
            raise ValueError("transposed experts with a scale for each row run only with option.engine=transformers")
        return Quantized.in_groups(self.scheme, self.values.T, by_run[:, self.groups].T)

    def in_runs(self) -> tuple["Quantized", NDArray[np.int32] | None]:
        """Sorts and pads each group into whole runs. Also returns each column's input (-1 for padding), if permuted."""
        run, used = self.scheme.run, np.flatnonzero(self.groups >= 0)
        used = used[np.argsort(self.groups[used], kind="stable")]
        members = np.split(used, np.flatnonzero(np.diff(self.groups[used])) + 1)
        padded = (np.pad(own, (0, -len(own) % run), constant_values=-1) if len(own) % run else own for own in members)
        order = np.concatenate([*padded])
        groups = self.groups[order[::run]]
        if self.scale_factors is not None and not np.array_equal(groups, np.arange(self.scales.shape[1])):
            return self.flattened().in_runs()  # The superblocks are no longer whole.
        own = replace(self._changed(lambda array: array[:, groups], _BY_ROW[1:]), groups=np.arange(len(order)) // run)
        if np.array_equal(order, np.arange(len(self.groups))):
            return own, None
        return replace(own, values=self.values.take(order, axis=1)), order.astype(np.int32)

    def _changed(self, change: Callable[[NDArray[Any]], NDArray[Any]], names: Sequence[str]) -> "Quantized":
        arrays: dict[str, Any] = {name: change(array) for name in names if (array := getattr(self, name)) is not None}
        return replace(self, **arrays)


Weight = NDArray[Any] | Quantized
"""[outputs, inputs]"""


def as_floats(weight: Weight) -> NDArray[np.float32]:
    """Dequantises or converts to float32, always into a new array."""
    if not isinstance(weight, Quantized):
        return to_float32(weight).copy()
    weight, groups = weight.flattened(), weight.groups
    floats = weight.scheme.levels[weight.values]
    floats -= 0 if weight.zeros is None else weight.zeros[:, groups]
    floats *= weight.scales[:, groups]
    floats -= 0 if weight.minimums is None else weight.minimums[:, groups]
    return to_float32(floats * (groups >= 0))


def nibbles(packed: NDArray[Any]) -> NDArray[np.uint8]:
    """Each byte's low nibble, and then its high one."""
    pairs: Any = np.ascontiguousarray(packed).view(np.uint8).astype("<u2")
    return np.asarray((pairs | pairs << 4) & 0x0F0F).view(np.uint8)


def fp4_scales(exponents: NDArray[np.uint8]) -> NDArray[np.float16]:
    """MXFP4's exponents have a bias of 127, and one more is taken off because FP4_LEVELS are doubled."""
    return np.ldexp(np.float32(1), exponents.astype(np.int32) - 128).astype(np.float16)


def are_alike(first: Weight, second: Weight) -> bool:
    """Whether two weights with the same inputs can be joined as they are."""
    if isinstance(first, Quantized) and isinstance(second, Quantized):
        return first.scheme == second.scheme and np.array_equal(first.groups, second.groups)
    return not (isinstance(first, Quantized) or isinstance(second, Quantized)) and first.dtype == second.dtype


def join_outputs(arrange: Callable[..., NDArray[Any]], *weights: Weight) -> Weight:
    """Fuses projections of one input, widening them if they are not alike, but keeping their values.

    `arrange` joins arrays, and may only move whole rows and pad with zeros.
    """
    if not all(are_alike(weights[0], weight) for weight in weights):
        wider = [_as_any_integers(weight) for weight in weights]
        is_enough = all(weight is not None and are_alike(weight, wider[0] or weight) for weight in wider)
        return join_outputs(arrange, *filter(None, wider)) if is_enough else arrange(*map(as_floats, weights))
    if not isinstance(first := weights[0], Quantized):
        return arrange(*weights)
    names = (name for name in _BY_ROW if getattr(first, name) is not None)
    arrays: dict[str, Any] = {name: arrange(*(getattr(weight, name) for weight in weights)) for name in names}
    return replace(first, **arrays)


def concatenated(*weights: Weight) -> Weight:
    return join_outputs(lambda *arrays: np.concatenate(arrays), *weights) if weights[1:] else weights[0]


def in_order(array: NDArray[Any], order: NDArray[np.int32] | None) -> NDArray[Any]:
    """Permutes the columns of a matrix with the same inputs, such as LoRA's A, by the `order` from `in_runs`."""
    return array if order is None else array[:, order] * (order >= 0)


def pad_inputs(pad: Callable[..., NDArray[Any]], weight: Weight) -> Weight:
    """`pad(array, axis)` inserts zeros."""
    if isinstance(weight, Quantized):
        return replace(weight, values=pad(weight.values, 1), groups=pad(weight.groups + 1, 0) - 1)
    return pad(weight, 1)


def _as_any_integers(weight: Weight) -> Quantized | None:
    """In the scheme that holds every other one's values. None for floats, and if a group is split across runs."""
    run = _ANY_INTEGERS.run
    if not isinstance(weight, Quantized) or weight.scheme.is_fp8 or len(weight.groups) % run:
        return None
    weight, groups = weight.flattened(), weight.groups[::run]
    if not np.array_equal(groups.repeat(run), weight.groups):
        return None
    levels = weight.scheme.levels.astype(np.int16)[weight.values]
    levels -= 0 if weight.zeros is None else weight.zeros[:, weight.groups]
    scales = to_float32(weight.scales[:, groups])
    minimums = np.zeros_like(scales) if weight.minimums is None else to_float32(weight.minimums[:, groups])
    return Quantized.in_groups(_ANY_INTEGERS, (levels + 128).astype(np.uint8), scales, minimums=minimums)
