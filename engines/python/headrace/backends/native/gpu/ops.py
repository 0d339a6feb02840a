"""Runs a model's forward pass over one step, on the GPU kernels. Nothing here waits for the device."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from headrace.backends.native.gpu.placed import PlacedAdapter, PlacedModel
from headrace.contracts.runner import given_rows
from headrace.kernels.gpu.int8_cache import quantize, rotate
from headrace.kernels.gpu.routing import Routes, choose, route
from headrace.kernels.gpu.step import GpuStep
from headrace.layers.attention import Attention, QueryGrowth
from headrace.layers.convolution import GatedConvolution
from headrace.layers.delta_net import GatedDeltaNet
from headrace.layers.latent_attention import LatentAttention
from headrace.layers.mamba import Mamba2
from headrace.layers.mlp import Activation
from headrace.layers.moe import MixtureOfExperts
from headrace.layers.norm import LayerNorm, RMSNorm
from headrace.layers.ops import Residual
from headrace.layers.rope import Rope
from headrace.layers.weights import Linear, Role, Table, Vector


class GpuOps:
    embedded: Tensor

    def __init__(
        self,
        placed: PlacedModel,
        caches: Mapping[str, tuple[Tensor, Tensor]],
        rope_tables: Mapping[Rope, Tensor],
        step: GpuStep,
        adapters: Sequence[tuple[PlacedAdapter, slice]] = (),
    ) -> None:
        self.hidden = torch.zeros(len(step.positions), placed.model.norm.size, device=placed.device)
        self._placed, self._kernels, self._caches = placed, placed.kernels, caches
        self._step = step
        self.adapters = adapters  # Each with its rows, among those that the next operations are given.
        self._cos_sin = {rope: _cos_sin(step.rope_positions, *table) for rope, table in rope_tables.items()}
        self._looked_up = {table: rows[step.token_ids] for table, rows in placed.tables.items()}
        self._query_factors: dict[QueryGrowth, Tensor] = {}
        self._routes: Routes | None = None
        self._given = [
            [
                None if array is None else placed.placer.tensor(array, dtype)
                for array, dtype in zip(own, (torch.int64, placed.dtype, placed.dtype), strict=True)
            ]
            for own in given_rows(step.batch, placed.model.norm.size)
        ]

    def embed(self, embedding: Linear) -> Tensor:
        table, token_ids = self._placed.matrices[embedding].weight[0], self._step.token_ids
        is_sharded = self._placed.model.rank.world_size > 1
        shifted: Tensor = token_ids - embedding.parts[0].index.start if is_sharded else token_ids
        own = shifted.clamp(0, len(table) - 1) if is_sharded else shifted
        self.embedded = table[own]
        for adapter, rows in self.adapters:
            if replaced := adapter.replaced.get(embedding):
                self.embedded[rows] = replaced[0][own[rows]]
        if is_sharded:
            self.embedded = self.all_reduce(self.embedded * (own == shifted)[:, None])
        for given, embeddings, _ in self._given:
            if embeddings is not None:
                self.embedded[given] = embeddings / self._placed.model.embedding_scale
        return self.embedded

    def look_up(self, table: Table, number: int) -> Tensor:
        return torch.unflatten(self._looked_up[table], 1, (table.num_slices, -1))[:, number]

    def add_and_norm(self, update: Tensor, residual: Residual, norm: RMSNorm | None) -> Tensor:
        if residual.norm:  # In float32, since Gemma 3's normed updates exceed the range of float16.
            update = self.norm(update.float(), residual.norm)
        update = update if residual.scale == 1 else update * residual.scale
        if norm and (norm.is_kept or isinstance(norm, LayerNorm)):
            return self._add_and_norm_plainly(update, residual, norm)
        weights = self._vector(residual.gain), self._vector(norm.weight if norm else None)
        out: Tensor = self._kernels["add_and_norm"](self.hidden, update, *weights, norm.epsilon if norm else 0.0)
        return out.to(self._placed.dtype)

    def norm(self, rows: Tensor, norm: RMSNorm) -> Tensor:
        out: Tensor = self._kernels["norm"](rows, self._vector(norm.weight), norm.epsilon)
        return out

    def add(self, total: Tensor, addend: Tensor, scale: float = 1.0, gate: Tensor | None = None) -> Tensor:
        return total.add_(addend, alpha=scale) if gate is None else total.addcmul_(addend, gate.sigmoid_(), value=scale)

    def add_given(self, total: Tensor, number: int) -> Tensor:
        for given, _, additions in self._given:
            if additions is not None:
                total[given] += additions[:, number]
        return total

    def matmul(self, linear: Linear, x: Tensor) -> Tensor:
        matrix = self._placed.matrices[linear]
        x = x.to(torch.float32 if linear.role is Role.ROUTER else self._placed.dtype)
        if linear.num_heads:
            blocks = torch.unflatten(matrix.weight[0], 0, (linear.num_heads, -1))
            heads = torch.unflatten(x, 1, (linear.num_heads, -1))
            return (heads.transpose(0, 1) @ blocks.mT).transpose(0, 1).flatten(1)
        if matrix.is_plain:
            out = functional.linear(x, matrix.weight[0], None if matrix.bias is None else matrix.bias[0])
        else:
            ordered, experts = x if matrix.order is None else x[:, matrix.order], self._routes and self._routes.experts
            out = self._kernels["matmul"](ordered, matrix.weight, matrix.scales, matrix.offsets, experts)
            if matrix.bias is not None:
                biases = matrix.bias[experts] if self._routes else matrix.bias[:1]
                torch.unflatten(out, 0, (len(biases), -1)).add_(biases[:, None])
        for adapter, rows in self.adapters:
            if factors := adapter.factors.get(linear):
                out[rows].addmm_(x[rows] @ factors.a, factors.b)
                if factors.affine:
                    out[rows] = out[rows] * factors.affine[0] + factors.affine[1]
            elif replaced := adapter.replaced.get(linear):
                out[rows] = functional.linear(x[rows], *replaced)
        return out

    def gated_matmul(self, linear: Linear, x: Tensor, activation: Activation) -> Tensor:
        return self._activated(self.matmul(linear, x), activation, linear.is_gated)

    def activate(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        return self._activated(torch.cat([gate, up], 1), activation, is_gated=True)

    def squared_relu(self, rows: Tensor) -> Tensor:
        return rows.relu_().square_()

    def attend(self, layer: Attention, qkv: Tensor, gate: Tensor | None) -> Tensor:
        cache, step = self._caches[layer.kv_source or layer.name], self._step.windowed if layer.window else self._step
        qkv, epsilon = qkv.view(len(qkv), -1, layer.head_size), layer.qk_norms[0].epsilon if layer.qk_norms else 0.0
        norm_weights = self._vector(layer.qk_norm_weights)
        norms = None if norm_weights is None else norm_weights.view(-1, layer.head_size), epsilon, layer.norms_values
        num_written = layer.heads.num_kv_heads if layer.cache else 0
        written = cache[0][:num_written], cache[1][: num_written * layer.heads.has_values]
        query, is_int8 = qkv[:, : layer.heads.num_heads], cache[0].dtype == torch.int8
        if is_int8:
            floats = qkv.new_empty((2, num_written, len(qkv), layer.head_size))
            self._kernels["rope_and_store"](qkv, self._cos_sin[layer.rope], *floats, step.by_row, *norms)
            for store, rows in zip(written, quantize(rotate(floats)), strict=True):
                store[:, step.slots] = rows
            query = rotate(query)
        else:
            self._kernels["rope_and_store"](qkv, self._cos_sin[layer.rope], *written, step, *norms)
        if growth := layer.query_growth:
            if growth not in self._query_factors:
                self._query_factors[growth] = 1 + growth.rate * (step.positions // growth.period).log1p()[:, None, None]
            query.mul_(self._query_factors[growth])
        options = layer.scale, layer.window, layer.softcap, self._vector(layer.sinks)
        out: Tensor = self._kernels["attend"](query, *cache, step, *options)
        out = rotate(out) if is_int8 else out
        return out.flatten(1) if gate is None else out.flatten(1).mul_(gate.sigmoid_())

    def join_latents(
        self, layer: LatentAttention, queries: tuple[Tensor, Tensor], key: tuple[Tensor, Tensor]
    ) -> Tensor:
        num_halves = 2 * (layer.heads.num_heads + 1)
        latents, rotaries = (
            torch.unflatten(torch.cat(pair, 1), 1, (num_halves, -1)) for pair in zip(queries, key, strict=True)
        )
        return torch.cat([rotaries, latents], 2).flatten(1)

    def delta_rule(self, layer: GatedDeltaNet, qkvz: Tensor, ba: Tensor) -> Tensor:
        num_channels, states = layer.cache.num_channels, self._caches[layer.name][1]
        qkv = self._convolve(layer, qkvz[:, :num_channels], None, applies_silu=True)
        scanned = self._kernels["delta_rule"](qkv, ba, self._vector(layer.decay), states, self._step)
        norm = self._vector(layer.norm_weight), layer.epsilon
        out: Tensor = self._kernels["gated_norm"](scanned, qkvz[:, num_channels:], *norm)
        return out

    def selective_scan(self, layer: Mamba2, projected: Tensor) -> Tensor:
        num_channels, own = layer.cache.num_channels, layer.own_heads
        convolved = self._convolve(layer, projected[:, :num_channels], layer.conv_bias, applies_silu=True)
        arguments = self._vector(layer.scalars), self._caches[layer.name][1], self._step, *layer.dt_limits
        heads: Tensor = self._kernels["selective_scan"](convolved, projected[:, num_channels:], *arguments)
        # A norm's group may span several ranks.
        squares = self.all_reduce(functional.pad(heads.square().mean(2), (own.start, layer.num_heads - own.stop)))
        groups = torch.unflatten(squares, 1, (layer.num_norm_groups, -1))
        scales = (groups.mean(2, keepdim=True) + layer.epsilon).rsqrt().expand_as(groups).flatten(1)
        return (heads * scales[:, own.start : own.stop, None]).flatten(1) * self._placed.vectors[layer.norm_weight]

    def gated_convolution(self, layer: GatedConvolution, projected: Tensor) -> Tensor:
        b, c, x = projected.chunk(3, 1)
        return self._convolve(layer, b * x, layer.conv_bias, applies_silu=False).mul_(c)

    def dispatch(self, layer: MixtureOfExperts, scores: Tensor, x: Tensor) -> Tensor:
        choice = choose(scores, layer.routing, self._vector(layer.choice_bias), self._vector(layer.expert_scales))
        self._routes = route(*choice, layer.routing.num_experts)
        return self._routes.dispatch(x)

    def combine(self, results: Tensor) -> Tensor:
        routes, self._routes = self._routes, None
        assert routes
        return routes.combine(results)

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

    def states(self, x: Tensor) -> Tensor:
        return x

    def _add_and_norm_plainly(self, update: Tensor, residual: Residual, norm: RMSNorm) -> Tensor:
        """For encoders, which have no kernel of their own for this."""
        self.hidden += update
        self.hidden *= self._placed.vectors[residual.gain] if residual.gain else 1
        if isinstance(norm, LayerNorm):
            weights = self._vector(norm.weight), self._vector(norm.bias)
            normed = functional.layer_norm(self.hidden, (norm.size,), *weights, norm.epsilon)
        else:
            normed = self.norm(self.hidden, norm)
        self.hidden = normed.clone() if norm.is_kept else self.hidden
        return normed

    def _activated(self, rows: Tensor, activation: Activation, is_gated: bool) -> Tensor:
        if is_gated and not activation.is_exact_gelu:
            out: Tensor = self._kernels["gate"](rows, *activation[:4])
            return out
        gate, *up = rows.chunk(1 + is_gated, 1)
        if activation.is_exact_gelu:
            return functional.gelu(gate) * up[0] if up else functional.gelu(gate)
        return gate * torch.sigmoid(gate * (activation.slope + activation.cube * gate * gate))

    def _convolve(
        self, layer: GatedDeltaNet | Mamba2 | GatedConvolution, rows: Tensor, bias: Vector | None, applies_silu: bool
    ) -> Tensor:
        weights = self._placed.vectors[layer.conv][:, 0], self._vector(bias)
        out: Tensor = self._kernels["convolve"](rows, *weights, self._caches[layer.name][0], self._step, applies_silu)
        return out

    def _vector(self, vector: Vector | None) -> Tensor | None:
        return self._placed.vectors[vector] if vector else None


def _cos_sin(positions: Tensor, frequencies: Tensor, factors: Tensor, axes: Tensor) -> Tensor:
    angles = positions[:, axes.long()] * frequencies
    return torch.cat([angles.cos() * factors, angles.sin() * factors], 1)
