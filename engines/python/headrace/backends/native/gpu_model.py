"""One rank's weights on its GPU, and the forward pass over them."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from headrace.backends.native.architecture import Architecture
from headrace.backends.native.gpu_weights import Placer, Product
from headrace.backends.native.rope import Rotations
from headrace.backends.native.sites import Place, join_factors
from headrace.backends.native.weights import Weights
from headrace.contracts.adapter import Factors
from headrace.kernels.gpu.checks import is_triton, verified
from headrace.kernels.gpu.routing import route
from headrace.kernels.gpu.step import BLOCK_SIZE, Step
from headrace.kernels.gpu.trials import Heads, Trials

PackedAdapter = list[tuple[Tensor, Tensor] | None]
"""For each product, A and B transposed."""

Spans = Sequence[tuple[PackedAdapter, slice]]


class GpuModel:
    def __init__(self, architecture: Architecture, weights: Weights, placer: Placer) -> None:
        self.architecture, self.shard, self.placer = architecture, weights.shard, placer
        self.device, self.dtype = device, dtype = placer.device, placer.dtype
        self._embedding = placer.tensor(weights.embedding(), dtype)
        self._head = Product(self._embedding[None]) if (own := weights.head()) is None else placer.product(own)
        self._final_gain = placer.tensor(weights.final_gain())
        self._layers = [placer.layer(weights.layer(number)) for number in range(len(architecture.windows))]
        size = architecture.head_size
        num_query, num_kv = ((each.stop - each.start) // size for each in (self.shard.queries, self.shard.keys))
        self._heads = heads = Heads(num_query, num_kv, size, size)
        self.token_bytes = 2 * len(self._layers) * num_kv * size * dtype.itemsize
        products = (self._head, *(each for layer in self._layers for each in layer.products))
        kinds = {(each.weight.shape, each.weight.dtype) for each in products if not _is_plain(each)}
        trials = Trials(device, dtype)
        self._attend = verified("attend", trials.attend(heads, dtype, architecture.score_cap))
        self._add_and_norm = verified("add_and_norm", trials.add_and_norm(architecture.hidden_size))
        self._rotate = verified("rotate_and_store", trials.rotate_and_store(heads, architecture.norms_heads))
        self._gate = verified("gate", trials.gate(self._layers[0].products[Place.GATE_UP].weight.shape[1] // 2))
        self._multiply = verified("multiply", trials.multiply(kinds))
        waiting = (self._attend, self._rotate, *[self._multiply] * bool(architecture.experts))  # In their plain forms.
        self.can_be_captured = all(map(is_triton, waiting))

    def new_cache(self, num_blocks: int) -> Tensor:
        shape = (len(self._layers), 2, self._heads.num_kv, num_blocks * BLOCK_SIZE, self._heads.key_size)
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def pack_adapter(self, factors: Factors) -> PackedAdapter:
        shard, whole, place = self.shard, slice(None), self.placer.tensor
        parts = [  # Of each product's inputs, and of its projections' outputs.
            (whole, (shard.queries, shard.keys, shard.keys)),
            (shard.queries, (whole,)),
            (whole, (shard.inner, shard.inner)),
            (shard.inner, (whole,)),
        ]
        packed: PackedAdapter = []
        for site, (inputs, outputs) in zip(join_factors(self.architecture, factors), cycle(parts)):
            pair = site and (site.a[:, inputs], np.concatenate([b[e] for b, e in zip(site.bs, outputs, strict=True)]))
            packed.append(pair and (place(pair[0], self.dtype).T, place(pair[1], self.dtype).T))
        return packed

    def forward(self, step: Step, cache: Tensor, rotations: Rotations, spans: Spans = ()) -> Tensor:
        """Each row's state before the head. Nothing here waits for the device."""
        shape, heads, epsilon = self.architecture, self._heads, self.architecture.norm_epsilon
        angles = [(step.positions[:, None] * frequencies, scale) for frequencies, scale in rotations.tables]
        turns = [torch.cat([each.cos(), each.sin()], 1) * scale for each, scale in angles]
        # The residual stream is hidden + delta: each block leaves its result in delta, and the next norm adds it.
        delta = _scaled(self._embed(step.token_ids), shape.embedding_scale)
        hidden = torch.zeros_like(delta, dtype=torch.float32)
        for number, (layer, window, (keys, values)) in enumerate(zip(self._layers, shape.windows, cache, strict=True)):
            normed = self._normed(hidden, delta, layer.gains.attention)
            qkv = self._adapted(normed, number, Place.QKV, spans).view(len(hidden), -1, heads.key_size)
            self._rotate(qkv, turns[rotations.by_layer[number]], keys, values, step, layer.gains.heads, epsilon)
            query = qkv[:, : heads.num_query]
            attended = self._attend(query, keys, values, step, shape.score_scale, window, shape.score_cap)
            delta = self._result(
                self._adapted(attended.flatten(1), number, Place.OUTPUT, spans), layer.gains.attention_result
            )
            normed = self._normed(hidden, delta, layer.gains.feed_forward)
            delta = self._result(self._feed_forward(normed, number, spans), layer.gains.feed_forward_result)
        return self._normed(hidden, delta, self._final_gain)

    def logits(self, states: Tensor) -> Tensor:
        own, part = self._product(states, self._head), self.shard.vocabulary
        if cap := self.architecture.logit_cap:
            own = (own.float() / cap).tanh_().mul_(cap)
        if self.shard.num_ranks == 1:
            return own
        return self._summed(functional.pad(own, (part.start, self.architecture.vocab_size - part.stop)))

    def _embed(self, token_ids: Tensor) -> Tensor:
        if self.shard.num_ranks == 1:
            return self._embedding[token_ids]
        places = token_ids - self.shard.vocabulary.start
        own = places.clamp(0, len(self._embedding) - 1)
        return self._summed(self._embedding[own] * (own == places)[:, None])

    def _normed(self, hidden: Tensor, delta: Tensor, gain: Tensor) -> Tensor:
        normed: Tensor = self._add_and_norm(hidden, delta, gain, self.architecture.norm_epsilon)
        return normed.to(self.dtype)

    def _feed_forward(self, inputs: Tensor, number: int, spans: Spans) -> Tensor:
        (_, router, products), shape = self._layers[number], self.architecture
        if router is None or shape.experts is None:
            gated = self._gate(self._adapted(inputs, number, Place.GATE_UP, spans), *shape.activation)
            return self._adapted(gated, number, Place.DOWN, spans)
        routes = route(functional.linear(inputs.float(), router), shape.experts.num_active, shape.experts.renormalises)
        gated = self._gate(
            self._product(routes.send(inputs), products[Place.GATE_UP], routes.experts), *shape.activation
        )
        return routes.mix(self._product(gated, products[Place.DOWN], routes.experts))

    def _result(self, part: Tensor, gain: Tensor | None) -> Tensor:
        result = self._summed(part)
        if gain is not None:  # In float32, since Gemma 3's results then pass the range of float16.
            nothing = torch.zeros_like(result, dtype=torch.float32)
            result = self._add_and_norm(nothing, result.float(), gain, self.architecture.norm_epsilon)
        return _scaled(result, self.architecture.result_scale)

    def _adapted(self, inputs: Tensor, layer: int, place: Place, spans: Spans) -> Tensor:
        out = self._product(inputs, self._layers[layer].products[place])
        for packed, rows in spans:
            if pair := packed[place.site(layer)]:
                out[rows].addmm_(inputs[rows] @ pair[0], pair[1])
        return out

    def _product(self, inputs: Tensor, product: Product, experts: Tensor | None = None) -> Tensor:
        if _is_plain(product):
            return functional.linear(inputs, product.weight[0], product.bias)
        out: Tensor = self._multiply(
            inputs if product.order is None else inputs[:, product.order], *product[:3], experts
        )
        return out if product.bias is None else out.add_(product.bias)

    def _summed(self, part: Tensor) -> Tensor:
        if self.shard.num_ranks > 1:
            torch.distributed.all_reduce(part)
        return part


def _is_plain(product: Product) -> bool:
    return product.scales is None and len(product.weight) == 1


def _scaled(values: Tensor, scale: float) -> Tensor:
    return values if scale == 1 else values * scale
