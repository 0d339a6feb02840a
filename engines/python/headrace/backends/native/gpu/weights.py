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
from headrace.kernels.bfloat16 import BFLOAT16
from headrace.kernels.int4 import RUN, SPANS, Int4, Weight, as_floats, join_outputs
from headrace.layers.weights import Linear, Role


class Matrix(NamedTuple):
    """`weight`, `scales` and `zeros` are laid out as `kernels.gpu.plain.matmul` takes them."""

    weight: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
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
        if isinstance(weight, Int4):
            weight, order = weight.in_runs()
            tensors = (self.tensor(array) for array in (weight.values, weight.scales, weight.zeros))
            matrix = _int4_matrix(*tensors)._replace(order=None if order is None else self.tensor(order))
            return matrix._replace(zeros=None) if weight.is_fp4 else matrix
        floats = self.tensor(weight, self.dtype)
        if quantize == "int4":
            padding = (0, -weight.shape[1] % RUN)
            padded = functional.pad(torch.arange(weight.shape[1], device=self.device), padding) if padding[1] else None
            return _int4_matrix(*_to_int4(functional.pad(floats.float(), padding)))._replace(order=padded)
        if quantize == "int8":
            scales = floats.abs().amax(1).float().clamp(1e-30) / 127
            return Matrix((floats / scales[:, None]).round_().to(torch.int8)[None], scales[None])
        return Matrix(floats[None])

    def _fused(self, linear: Linear, reader: WeightReader, expert: int) -> Matrix:
        weights, biases = zip(*reader.projections(linear, expert), strict=True)
        weight = join_outputs(lambda *parts: np.concatenate(parts), *weights) if weights[1:] else weights[0]
        bias = np.concatenate(biases)[None]
        if linear.role is Role.ROUTER:
            return Matrix(self.tensor(as_floats(weight))[None], bias=self.tensor(bias))
        matrix = self.matrix(weight, self.quantize if linear.role is Role.BLOCK else None)
        return matrix._replace(bias=self.tensor(bias, self.dtype))


def _stack(matrices: Iterable[Matrix]) -> Matrix:
    first, *others = matrices
    if not others:
        return first
    names = [name for name in ("weight", "scales", "zeros", "bias") if getattr(first, name) is not None]
    return first._replace(**{name: torch.cat([getattr(own, name) for own in (first, *others)]) for name in names})


def _int4_matrix(values: Tensor, scales: Tensor, zeros: Tensor) -> Matrix:
    low, high = values.view(len(values), -1, 2, RUN // 2).unbind(2)
    return Matrix((low | high << 4).flatten(1)[None], scales[None], zeros[None])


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
