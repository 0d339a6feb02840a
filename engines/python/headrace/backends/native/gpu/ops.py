"""Runs a model's forward pass over one step, on the GPU kernels. Nothing here waits for the device."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from headrace.backends.native.gpu.placed import PlacedAdapter, PlacedModel
from headrace.kernels.gpu.routing import Routing, route
from headrace.kernels.gpu.step import GpuStep
from headrace.layers.attention import Attention
from headrace.layers.delta_net import GatedDeltaNet
from headrace.layers.layer import Layer
from headrace.layers.mlp import Activation
from headrace.layers.moe import MixtureOfExperts
from headrace.layers.norm import RMSNorm
from headrace.layers.rope import Rope
from headrace.layers.weights import Linear, Role


class GpuOps:
    def __init__(
        self,
        placed: PlacedModel,
        caches: Mapping[Layer, tuple[Tensor, Tensor]],
        rope_tables: Mapping[Rope, Tensor],
        step: GpuStep,
        adapters: Sequence[tuple[PlacedAdapter, slice]] = (),
    ) -> None:
        self._placed, self._kernels, self._caches, self._step, self._adapters = (
            placed,
            placed.kernels,
            caches,
            step,
            adapters,
        )
        self._cos_sin = {rope: _cos_sin(step.positions, *table) for rope, table in rope_tables.items()}
        self._hidden = torch.zeros(len(step.positions), placed.model.norm.size, device=placed.device)
        self._routing: Routing | None = None

    def embed(self, embedding: Linear) -> Tensor:
        table, token_ids = self._placed.matrices[embedding].weight[0], self._step.token_ids
        if self._placed.model.rank.world_size == 1:
            return table[token_ids]
        rows: Tensor = token_ids - embedding.parts[0].index.start
        own = rows.clamp(0, len(table) - 1)
        return table[own] * (own == rows)[:, None]

    def add_and_norm(self, update: Tensor, update_norm: RMSNorm | None, update_scale: float, norm: RMSNorm) -> Tensor:
        if update_norm:  # In float32, since Gemma 3's normed updates exceed the range of float16.
            update = self._add_and_norm(torch.zeros_like(self._hidden), update.float(), update_norm)
        update = update if update_scale == 1 else update * update_scale
        return self._add_and_norm(self._hidden, update, norm).to(self._placed.dtype)

    def matmul(self, linear: Linear, x: Tensor) -> Tensor:
        matrix = self._placed.matrices[linear]
        if matrix.is_plain:
            out = functional.linear(x.float() if linear.role is Role.ROUTER else x, matrix.weight[0], matrix.bias)
        else:
            ordered, experts = (
                x if matrix.order is None else x[:, matrix.order],
                self._routing and self._routing.experts,
            )
            out = self._kernels["matmul"](ordered, matrix.weight, matrix.scales, matrix.zeros, experts)
            out = out if matrix.bias is None else out.add_(matrix.bias)
        for adapter, rows in self._adapters:
            if factors := adapter.get(linear):
                out[rows].addmm_(x[rows] @ factors[0], factors[1])
        return out

    def gated_matmul(self, linear: Linear, x: Tensor, activation: Activation) -> Tensor:
        out: Tensor = self._kernels["gate"](self.matmul(linear, x), *activation)
        return out

    def attend(self, layer: Attention, qkv: Tensor, gate: Tensor | None) -> Tensor:
        (keys, values), step = self._caches[layer], self._step.windowed if layer.window else self._step
        qkv, epsilon = qkv.view(len(qkv), -1, layer.head_size), layer.qk_norms[0].epsilon if layer.qk_norms else 0.0
        norm_weights = self._placed.vectors[layer.qk_norm_weights].view(2, -1) if layer.qk_norm_weights else None
        self._kernels["rope_and_store"](qkv, self._cos_sin[layer.rope], keys, values, step, norm_weights, epsilon)
        query = qkv[:, : layer.cache.num_heads]
        out: Tensor = self._kernels["attend"](query, keys, values, step, layer.scale, layer.window, layer.softcap)
        return out.flatten(1) if gate is None else out.flatten(1).mul_(gate.sigmoid_())

    def delta_rule(self, layer: GatedDeltaNet, qkvz: Tensor, ba: Tensor) -> Tensor:
        (conv_states, states), vectors, num_channels = (
            self._caches[layer],
            self._placed.vectors,
            layer.cache.num_channels,
        )
        qkv = self._kernels["convolve"](qkvz[:, :num_channels], vectors[layer.conv][:, 0], conv_states, self._step)
        scanned = self._kernels["delta_rule"](qkv, ba, vectors[layer.decay], states, self._step)
        out: Tensor = self._kernels["gated_norm"](
            scanned, qkvz[:, num_channels:], vectors[layer.norm_weight], layer.epsilon
        )
        return out

    def dispatch(self, layer: MixtureOfExperts, scores: Tensor, x: Tensor) -> Tensor:
        self._routing = route(scores, layer.num_active, layer.renormalises)
        return self._routing.dispatch(x)

    def combine(self, results: Tensor) -> Tensor:
        routing, self._routing = self._routing, None
        assert routing
        return routing.combine(results)

    def add_gated(self, total: Tensor, addend: Tensor, gate: Tensor) -> Tensor:
        return total.addcmul_(addend, gate.sigmoid_())

    def all_reduce(self, part: Tensor) -> Tensor:
        if self._placed.model.rank.world_size > 1:
            torch.distributed.all_reduce(part)
        return part

    def logits(self, lm_head: Linear, x: Tensor, softcap: float | None) -> Tensor:
        """The logits, which are zero outside this rank's shard of the vocabulary."""
        own, (part,) = self.matmul(lm_head, x), lm_head.parts
        own = (own.float() / softcap).tanh_().mul_(softcap) if softcap else own
        if part.num_rows == part.num_stored_rows:
            return own
        return functional.pad(own, (part.index.start, part.num_stored_rows - part.index.stop))

    def _add_and_norm(self, hidden: Tensor, update: Tensor, norm: RMSNorm) -> Tensor:
        out: Tensor = self._kernels["add_and_norm"](hidden, update, self._placed.vectors[norm.weight], norm.epsilon)
        return out


def _cos_sin(positions: Tensor, frequencies: Tensor, factors: Tensor) -> Tensor:
    angles = positions[:, None] * frequencies
    return torch.cat([angles.cos() * factors, angles.sin() * factors], 1)
