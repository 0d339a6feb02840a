"""Packs a weight matrix into the panels that the matmul reads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.kernels.cpu.formats import GROUP, INT8, PRUNED, WeightFormat, format_of
from headrace.kernels.cpu.formats.pruned import SCALES_BYTES, drop_zeros
from headrace.kernels.cpu.isa import ISA
from headrace.kernels.cpu.memory import allocate, round_up
from headrace.kernels.quantized import Quantized, Weight

SLAB_BYTES = 16 << 10
"""A slab is a panel's cache block along the inputs (BLIS's KC). Two slabs, widened, stay in L1."""

_PANELS_AT_ONCE = 8  # Keeps the copies made while packing small enough for the CPU's cache.
_MIN_ZEROS = 0.35  # Below this sparsity, expanding the zeros costs more than reading them.


@dataclass(frozen=True, slots=True, eq=False)
class Matrix:
    """Packed [outputs, inputs] weights and a bias, zero-padded to whole groups. Experts are stacked end to end."""

    form: WeightFormat
    num_panels: int
    num_groups: int
    squares: NDArray[np.uint8]
    starts: NDArray[np.int64]  # The byte offset of each slab in `squares`, then the end of the last.
    bias: NDArray[np.float32]
    order: NDArray[np.int32] | None = None  # The input of each column, if permuted. Negative for padding.
    num_heads: int = 1  # If block-diagonal: each head has an even number of panels, and inputs of its own.

    @property
    def num_columns(self) -> int:
        return self.num_groups * GROUP

    @property
    def slab_groups(self) -> int:
        return _slab_groups(self.form, self.num_groups)

    @property
    def num_slabs(self) -> int:
        return -(-self.num_groups // self.slab_groups)

    def rows(self, indices: NDArray[np.int32]) -> NDArray[np.float32]:
        """Unpacks some rows. The embedding lookup uses this, so that a tied embedding needs no second copy."""
        panels, columns = np.divmod(indices, GROUP)
        return self.form.rows(self.squares.reshape(self.num_panels, self.num_groups, -1), panels, columns)


def pack(form: WeightFormat, weights: Weight, bias: NDArray[Any] | None = None) -> Matrix:
    """A checkpoint's quantised weights stay as they are, whatever `form` is."""
    order = None
    if isinstance(weights, Quantized):
        weights, order = weights.in_runs()
        form = format_of(weights.scheme)
        order = None if order is None else np.pad(order, (0, -len(order) % GROUP), constant_values=-1)
    num_panels, num_groups = (round_up(size, GROUP) // GROUP for size in weights.shape)
    squares = allocate((num_panels, num_groups, form.square_bytes), np.uint8)
    for first in range(0, num_panels, _PANELS_AT_ONCE):
        end = first + _PANELS_AT_ONCE
        form.fill(squares[first:end], weights[first * GROUP : end * GROUP, :])
    padded_bias = np.zeros(num_panels * GROUP, np.float32)
    if bias is not None:
        padded_bias[: len(bias)] = bias
    starts = _starts(form, np.full((num_panels, num_groups), form.square_bytes))
    return Matrix(form, num_panels, num_groups, squares.reshape(-1), starts, padded_bias, order)


def stack(matrices: Sequence[Matrix]) -> Matrix:
    """Stacks a layer's experts, which must have one shape and column order, and not yet be compressed."""
    first, *others = matrices
    if not others:
        return first
    if any(matrix.form != first.form for matrix in others):
        raise ValueError("only some of a layer's experts are quantised, which only option.engine=transformers takes")
    if not all(np.array_equal(matrix.order, first.order) for matrix in others):  # type: ignore[arg-type]
        raise ValueError(
            "a layer's experts differ in their columns' order, which only option.engine=transformers takes"
        )
    starts = _starts(first.form, np.full((len(matrices) * first.num_panels, first.num_groups), first.form.square_bytes))
    squares, bias = (np.concatenate([getattr(matrix, name) for matrix in matrices]) for name in ("squares", "bias"))
    return replace(first, squares=squares, starts=starts, bias=bias)


def compressed(matrix: Matrix) -> Matrix:
    """Converts a sparse int8 matrix to the pruned format, if the CPU has a fast expanding load."""
    if matrix.form != INT8 or not ISA.expands_bytes:
        return matrix
    squares = matrix.squares.reshape(-1, INT8.square_bytes)
    if np.mean(squares[::7, SCALES_BYTES:] == ISA.int8_bias) < _MIN_ZEROS:
        return matrix
    out, sizes = allocate((2 * squares.size,), np.uint8), np.empty(len(squares), np.int64)
    drop_zeros(squares, out, sizes)
    starts = _starts(PRUNED, sizes.reshape(-1, matrix.num_groups))
    return replace(matrix, form=PRUNED, squares=out[: starts[-1]], starts=starts)


def _slab_groups(form: WeightFormat, num_groups: int) -> int:
    num_slabs = -(-num_groups // (SLAB_BYTES // form.widened.square_bytes))
    return form.squares_together if form.squares_together > 1 else -(-num_groups // num_slabs)


def _starts(form: WeightFormat, square_sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    num_groups = square_sizes.shape[1]
    slab_sizes = np.add.reduceat(square_sizes, np.arange(0, num_groups, _slab_groups(form, num_groups)), axis=1)
    return np.concatenate([[0], slab_sizes.cumsum()])
