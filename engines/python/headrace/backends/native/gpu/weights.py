"""Places weights on a GPU, as its matmuls read them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from headrace.backends.native.weights import WeightReader
from headrace.checkpoints.gguf.weights import QuantizedTable
from headrace.kernels.bfloat16 import BFLOAT16
from headrace.kernels.quantized import FP4_LEVELS, RUN, SPANS, Quantized, Weight, as_floats, concatenated
from headrace.layers.weights import Linear, Role


class Matrix(NamedTuple):
    """`weight`, `scales` and `offsets` are laid out as `kernels.gpu.plain.matmul` takes them."""

    weight: Tensor
    scales: Tensor | None = None
    offsets: Tensor | None = None
    order: Tensor | None = None  # The input of each column, if the columns are permuted.
    bias: Tensor | None = None  # [expert, output], with a last row for the tiles that have no expert.

    @property
    def is_plain(self) -> bool:
        """Whether PyTorch's own matmul can take this matrix: unquantised, and without experts."""
        return self.scales is None and len(self.weight) == 1


@dataclass(frozen=True, slots=True)
class Placer:
    device: torch.device
    dtype: torch.dtype
    quantize: str | None

    def tensor(self, array: NDArray[Any], dtype: torch.dtype | None = None) -> Tensor:
        tensor = torch.from_numpy(np.array(array, order="C"))  # A copy: the array may be a view of a mapped file.
        tensor = (tensor.view(torch.bfloat16) if array.dtype == BFLOAT16 else tensor).to(self.device)
        return tensor.to(dtype or tensor.dtype)

    def linear(self, linear: Linear, reader: WeightReader) -> Matrix:
        matrix = _stack(self._fused(linear, reader, expert) for expert in range(linear.num_experts or 1))
        assert matrix.bias is not None
        return matrix._replace(bias=functional.pad(matrix.bias, (0, 0, 0, 1)) if matrix.bias.any() else None)

    def matrix(self, weight: Weight, quantize: str | None = None) -> Matrix:
        if isinstance(weight, Quantized) and not (weight.scheme.is_fp8 and quantize):
            return self._quantized(weight.flattened())
        weight = as_floats(weight) if isinstance(weight, Quantized) else weight
        floats = self.tensor(weight, self.dtype)
        if quantize == "int4":
            padding = (0, -weight.shape[1] % RUN)
            padded = functional.pad(torch.arange(weight.shape[1], device=self.device), padding) if padding[1] else None
            return _int4_matrix(*_to_int4(functional.pad(floats.float(), padding)))._replace(order=padded)
        if quantize == "int8":
            scales = floats.abs().amax(1).float().clamp(1e-30) / 127
            return Matrix((floats / scales[:, None]).round_().to(torch.int8)[None], scales[None])
        return Matrix(floats[None])

    def table(self, table: NDArray[Any] | QuantizedTable) -> Tensor:
        if not isinstance(table, QuantizedTable):
            return self.tensor(table, self.dtype)
        parts = np.array_split(np.arange(len(table.blocks)), 64)
        return torch.cat([self.tensor(table.rows(rows), self.dtype) for rows in parts if len(rows)])

    def _quantized(self, weight: Quantized) -> Matrix:
        """Keeps the values. Those that are no plain nibble, FP4 or FP8 become int8."""
        scheme, order = weight.scheme, None
        is_by_output = scheme.bits == 8 and weight.scales.shape[1] == 1
        if not is_by_output:
            weight, order = weight.in_runs()
        values, scales = self.tensor(weight.values), self.tensor(weight.scales)
        given = weight.zeros if weight.minimums is None else weight.minimums
        offsets = None if given is None else self.tensor(given)
        if order is not None:  # Padding takes the first input, so its weights must come out as zero.
            if scheme.has_minimums and (order < 0).any():
                return Matrix(self.tensor(as_floats(weight) * (order >= 0), self.dtype)[None], order=self.tensor(order))
            zeros = (
                self.tensor(np.array(np.nanargmin(np.abs(scheme.levels))))
                if offsets is None or scheme.has_minimums
                else offsets.repeat_interleave(scheme.run, 1)
            )
            values = torch.where(self.tensor(order < 0), zeros.byte(), values)
        if scheme.bits == 4 and scheme.table in ((), FP4_LEVELS):
            offsets = torch.full_like(scales, scheme.zero).byte() if offsets is None and not scheme.table else offsets
            values = _in_pairs(values, scheme.run)
        elif not scheme.is_fp8:
            values = self.tensor(scheme.levels).to(torch.int8)[values.int()]
        scales = scales[:, 0].float() if is_by_output else scales
        return Matrix(
            values[None],
            scales[None],
            None if offsets is None else offsets[None],
            None if order is None else self.tensor(order),
        )

    def _fused(self, linear: Linear, reader: WeightReader, expert: int) -> Matrix:
        weights, biases = zip(*reader.projections(linear, expert), strict=True)
        weight = concatenated(*weights)
        bias = np.concatenate(biases)[None]
        if linear.role is Role.ROUTER:
            return Matrix(self.tensor(as_floats(weight))[None], bias=self.tensor(bias))
        if isinstance(weight, Quantized) and linear.role is Role.EMBEDDING:  # Rows are looked up in it.
            weight = as_floats(weight)
        matrix = self.matrix(weight, self.quantize if linear.role is Role.BLOCK else None)
        return matrix._replace(bias=self.tensor(bias, self.dtype))


def _stack(matrices: Iterable[Matrix]) -> Matrix:
    first, *others = matrices
    if not others:
        return first
    names = [name for name in ("weight", "scales", "offsets", "bias") if getattr(first, name) is not None]
    return first._replace(**{name: torch.cat([getattr(own, name) for own in (first, *others)]) for name in names})


def _int4_matrix(values: Tensor, scales: Tensor, zeros: Tensor) -> Matrix:
    return Matrix(_in_pairs(values, RUN)[None], scales[None], zeros[None])


def _in_pairs(values: Tensor, run: int) -> Tensor:
    low, high = values.view(len(values), -1, 2, run // 2).unbind(2)
    return (low | high << 4).flatten(1)


def _to_int4(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same scale search as the CPU's `quantizing.to_int4`, which cannot be used here since it needs Numba."""
    runs = weight.view(len(weight), -1, RUN)
    low, high = runs.amin(2, keepdim=True).clamp(max=0), runs.amax(2, keepdim=True).clamp(1e-20)
    best, scales, zeros = (torch.full_like(low, -1) for _ in range(3))
    for span in SPANS:
        inverse = span / (high - low)
        centred = (7.5 - (low + high) / 2 * inverse).round().clamp(0, 15)
        steps = (runs * inverse + centred).round_().clamp_(0, 15).sub_(centred)
        shared, energy = (steps * runs).sum(2, keepdim=True), steps.square().sum(2, keepdim=True) + 1e-20
        wins = shared * shared / energy > best
        found = (shared * shared / energy, best), (shared / energy, scales), (centred, zeros)
        best, scales, zeros = (torch.where(wins, new, old) for new, old in found)
    values = (runs / scales.clamp(1e-30) + zeros).round_().clamp_(0, 15)
    return values.flatten(1).byte(), scales[:, :, 0].half(), zeros[:, :, 0].byte()
