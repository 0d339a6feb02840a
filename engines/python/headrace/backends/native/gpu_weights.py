"""Places weights on a GPU, as its products read them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from headrace.backends.native.weights import Gains, Layer, Projection
from headrace.kernels.bfloat16 import BFLOAT16
from headrace.kernels.int4 import RUN, SPANS, Int4, Weight, join_outputs


class Product(NamedTuple):
    """The first three are as `kernels.gpu.plain.multiply` takes them."""

    weight: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    order: Tensor | None = None  # Which input each column takes, if not its own.
    bias: Tensor | None = None


class PlacedLayer(NamedTuple):
    gains: Gains
    router: Tensor | None
    products: tuple[Product, ...]  # By Place. With a router, the last two are the experts'.


@dataclass(frozen=True, slots=True)
class Placer:
    device: torch.device
    dtype: torch.dtype
    quantize: str | None

    def tensor(self, array: NDArray[Any], dtype: torch.dtype | None = None) -> Tensor:
        tensor = torch.from_numpy(np.array(array, order="C"))  # A copy: the array may be a view of a mapped file.
        tensor = (tensor.view(torch.bfloat16) if array.dtype == BFLOAT16 else tensor).to(self.device)
        return tensor.to(dtype or tensor.dtype)

    def layer(self, layer: Layer) -> PlacedLayer:
        pairs = [(self._joined([gate, up]), self._joined([down])) for gate, up, down in layer.feed_forwards]
        products = (self._joined(layer.qkv), self._joined([layer.output]), *map(_stack, zip(*pairs, strict=True)))
        router, *gains = (None if each is None else self.tensor(each) for each in (layer.router, *layer.gains))
        return PlacedLayer(Gains(*gains), router, products)

    def product(self, weight: Weight, quantize: str | None = None) -> Product:
        if isinstance(weight, Int4):
            weight, order = weight.in_runs()
            tensors = (self.tensor(each) for each in (weight.values, weight.scales, weight.zeros))
            return _int4_product(*tensors)._replace(order=None if order is None else self.tensor(order))
        floats = self.tensor(weight, self.dtype)
        if quantize == "int4":
            padding = (0, -weight.shape[1] % RUN)
            padded = functional.pad(torch.arange(weight.shape[1], device=self.device), padding) if padding[1] else None
            return _int4_product(*_to_int4(functional.pad(floats.float(), padding)))._replace(order=padded)
        if quantize == "int8":
            scales = floats.abs().amax(1).float().clamp(1e-30) / 127
            return Product((floats / scales[:, None]).round_().to(torch.int8)[None], scales[None])
        return Product(floats[None])

    def _joined(self, parts: Sequence[Projection]) -> Product:
        weights, biases = zip(*parts, strict=True)
        product = self.product(join_outputs(lambda *each: np.concatenate(each), *weights), self.quantize)
        return product._replace(bias=self.tensor(bias, self.dtype) if (bias := np.concatenate(biases)).any() else None)


def _stack(products: Iterable[Product]) -> Product:
    first, *others = products
    if not others:
        return first
    fields = zip(first[:3], *(each[:3] for each in others), strict=True)
    weight, scales, zeros = (None if each[0] is None else torch.cat(each) for each in fields)
    return first._replace(weight=weight, scales=scales, zeros=zeros)  # type: ignore[arg-type]


def _int4_product(values: Tensor, scales: Tensor, zeros: Tensor) -> Product:
    low, high = values.view(len(values), -1, 2, RUN // 2).unbind(2)
    return Product((low | high << 4).flatten(1)[None], scales[None], zeros[None])


def _to_int4(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The search of the CPU's `quantizing.to_int4`, which needs Numba."""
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
