"""One rank's weights on its GPU, and the forward pass over them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from headrace.backends.native.architecture import Architecture
from headrace.backends.native.sites import join_factors
from headrace.backends.native.weights import Layer, Projection, Weights
from headrace.contracts.adapter import Factors
from headrace.kernels.bfloat16 import BFLOAT16
from headrace.kernels.gpu.checks import is_triton, verified
from headrace.kernels.gpu.step import BLOCK_SIZE, Step
from headrace.kernels.gpu.trials import Heads, Trials

PackedAdapter = list[tuple[Tensor, Tensor] | None]
"""For each product, A and B transposed."""

Spans = Sequence[tuple[PackedAdapter, slice]]


@dataclass(frozen=True, slots=True)
class Product:
    weight: Tensor
    scales: Tensor | None  # If the weight is int8.
    bias: Tensor | None


@dataclass(frozen=True, slots=True)
class PlacedLayer:
    attention_gain: Tensor
    head_gains: Tensor | None
    feed_forward_gain: Tensor
    products: tuple[Product, ...]  # In the order of `join_factors`.


class GpuModel:
    def __init__(
        self, architecture: Architecture, weights: Weights, device: torch.device, dtype: torch.dtype, quantizes: bool
    ) -> None:
        self.architecture, self.shard, self.device, self.dtype = architecture, weights.shard, device, dtype
        self._quantizes = quantizes
        self._embedding = self._place(weights.embedding(), dtype)
        self._head = self._embedding if (own := weights.head()) is None else self._place(own, dtype)
        self._final_gain = self._place(weights.final_gain())
        self._layers = [self._place_layer(weights.layer(number)) for number in range(len(architecture.windows))]
        size = architecture.head_size
        num_query, num_kv = ((each.stop - each.start) // size for each in (self.shard.queries, self.shard.keys))
        self._heads = heads = Heads(num_query, num_kv, size, size)
        self.token_bytes = 2 * len(self._layers) * num_kv * size * dtype.itemsize
        trials, shapes = Trials(device, dtype), [each.weight.shape for each in self._layers[0].products]
        self._attend = verified("attend", trials.attend(heads, dtype, None))
        self._add_and_norm = verified("add_and_norm", trials.add_and_norm(architecture.hidden_size))
        self._rotate = verified("rotate_and_store", trials.rotate_and_store(heads, architecture.norms_heads))
        self._gate = verified("gate", trials.gate(shapes[3][1]))
        self._multiply_int8 = verified("multiply_int8", trials.multiply_int8(shapes if quantizes else []))
        self.can_be_captured = all(is_triton(each) for each in (self._attend, self._rotate))

    def new_cache(self, num_blocks: int) -> Tensor:
        shape = (len(self._layers), 2, self._heads.num_kv, num_blocks * BLOCK_SIZE, self._heads.key_size)
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def pack_adapter(self, factors: Factors) -> PackedAdapter:
        shard, whole = self.shard, slice(None)
        parts = [  # Of each product's inputs, and of its projections' outputs.
            (whole, (shard.queries, shard.keys, shard.keys)),
            (shard.queries, (whole,)),
            (whole, (shard.inner, shard.inner)),
            (shard.inner, (whole,)),
        ]
        packed: PackedAdapter = []
        for site, (inputs, outputs) in zip(join_factors(self.architecture, factors), cycle(parts)):
            pair = site and (site.a[:, inputs], np.concatenate([b[e] for b, e in zip(site.bs, outputs, strict=True)]))
            packed.append(pair and (self._place(pair[0], self.dtype).T, self._place(pair[1], self.dtype).T))
        return packed

    def forward(self, step: Step, cache: Tensor, rotation: tuple[Tensor, float], spans: Spans = ()) -> Tensor:
        """Each row's state before the head. Nothing here waits for the device."""
        shape, heads, epsilon = self.architecture, self._heads, self.architecture.norm_epsilon
        angles = step.positions[:, None] * rotation[0]
        turns = torch.cat([angles.cos(), angles.sin()], 1) * rotation[1]
        # The residual stream is hidden + delta: each block leaves its result in delta, and the next norm adds it.
        delta = self._embed(step.token_ids)
        hidden = torch.zeros_like(delta, dtype=torch.float32)
        for number, (layer, window, (keys, values)) in enumerate(zip(self._layers, shape.windows, cache, strict=True)):
            normed = self._add_and_norm(hidden, delta, layer.attention_gain, epsilon)
            qkv = self._product(normed, number, 0, spans).view(len(hidden), -1, heads.key_size)
            self._rotate(qkv, turns, keys, values, step, layer.head_gains, epsilon)
            attended = self._attend(qkv[:, : heads.num_query], keys, values, step, heads.key_size**-0.5, window, None)
            delta = self._summed(self._product(attended.flatten(1), number, 1, spans))
            normed = self._add_and_norm(hidden, delta, layer.feed_forward_gain, epsilon)
            delta = self._summed(self._product(self._gate(self._product(normed, number, 2, spans)), number, 3, spans))
        final: Tensor = self._add_and_norm(hidden, delta, self._final_gain, epsilon)
        return final

    def logits(self, states: Tensor) -> Tensor:
        own, part = functional.linear(states, self._head), self.shard.vocabulary
        if self.shard.num_ranks == 1:
            return own
        return self._summed(functional.pad(own, (part.start, self.architecture.vocab_size - part.stop)))

    def _embed(self, token_ids: Tensor) -> Tensor:
        if self.shard.num_ranks == 1:
            return self._embedding[token_ids]
        places = token_ids - self.shard.vocabulary.start
        own = places.clamp(0, len(self._embedding) - 1)
        return self._summed(self._embedding[own] * (own == places)[:, None])

    def _product(self, inputs: Tensor, layer: int, place: int, spans: Spans) -> Tensor:
        product = self._layers[layer].products[place]
        if product.scales is None:
            out = functional.linear(inputs, product.weight, product.bias)
        else:
            out = self._multiply_int8(inputs, product.weight, product.scales)
            out = out if product.bias is None else out.add_(product.bias)
        for packed, rows in spans:
            if pair := packed[4 * layer + place]:
                out[rows].addmm_(inputs[rows] @ pair[0], pair[1])
        return out

    def _summed(self, part: Tensor) -> Tensor:
        if self.shard.num_ranks > 1:
            torch.distributed.all_reduce(part)
        return part

    def _place_layer(self, layer: Layer) -> PlacedLayer:
        joined = ((layer.query, layer.key, layer.value), (layer.output,), (layer.gate, layer.up), (layer.down,))
        return PlacedLayer(
            self._place(layer.attention_gain),
            None if layer.head_gains is None else self._place(layer.head_gains),
            self._place(layer.feed_forward_gain),
            tuple(map(self._place_product, joined)),
        )

    def _place_product(self, parts: Sequence[Projection]) -> Product:
        weight, scales = torch.cat([self._place(each.weight, self.dtype) for each in parts]), None
        if self._quantizes:
            scales = weight.abs().amax(1).float().clamp(1e-30) / 127
            weight = (weight / scales[:, None]).round_().to(torch.int8)
        bias = np.concatenate([each.bias for each in parts])
        return Product(weight, scales, self._place(bias, self.dtype) if bias.any() else None)

    def _place(self, array: NDArray[Any], dtype: torch.dtype = torch.float32) -> Tensor:
        tensor = torch.from_numpy(np.array(array, order="C"))  # A copy: the array may be a view of a mapped file.
        return (tensor.view(torch.bfloat16) if array.dtype == BFLOAT16 else tensor).to(self.device).to(dtype)
