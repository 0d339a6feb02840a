"""One tensor-parallel rank's shard of a model on its GPU: the weights, and kernels checked at its sizes."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.backends.native.gpu.weights import Matrix, Placer
from headrace.backends.native.lora import Fused, changes_to, fuse
from headrace.backends.native.weights import WeightReader
from headrace.checkpoints.lora_changes import Base, Dense
from headrace.contracts.adapter import Tuning
from headrace.contracts.runner import Capabilities
from headrace.kernels.gpu.checks import is_triton, verified
from headrace.kernels.gpu.int8_cache import TAIL_BYTES
from headrace.kernels.gpu.step import BLOCK_SIZE
from headrace.kernels.gpu.trials import Heads, Trials
from headrace.layers.attention import Attention
from headrace.layers.cache import Cache, Recurrent, footprint_of
from headrace.layers.convolution import GatedConvolution
from headrace.layers.delta_net import GatedDeltaNet
from headrace.layers.mamba import Mamba2
from headrace.layers.model import Model
from headrace.layers.weights import Linear, Vector

_SYNCING = ("attend", "rope_and_store", "convolve", "delta_rule", "selective_scan")
"""The kernels whose PyTorch fallbacks sync with the GPU."""


class PlacedFactors(NamedTuple):
    a: Tensor  # Both are transposed.
    b: Tensor
    affine: tuple[Tensor, Tensor] | None  # The outputs' scales and shifts.


class PlacedAdapter(NamedTuple):
    factors: dict[Linear, PlacedFactors]
    replaced: dict[Linear, tuple[Tensor, Tensor]]  # This rank's weight and bias, for the embedding or the LM head.


class PlacedModel:
    def __init__(
        self, model: Model, reader: WeightReader, placer: Placer, base: Base, has_int8_cache: bool = False
    ) -> None:
        self._base = base
        self.model, self.placer, self.device, self.dtype = model, placer, placer.device, placer.dtype
        self._cache_dtype, self._tail = (torch.int8, TAIL_BYTES) if has_int8_cache else (placer.dtype, 0)
        self.footprint = footprint_of(map(self._as_stored, model.caches.values()), self._cache_dtype.itemsize)
        self.matrices: dict[Linear, Matrix] = {}
        for linear in model.linears:
            is_tied = linear.tied_to and reader.is_tied(linear)
            self.matrices[linear] = self.matrices[model.embedding] if is_tied else placer.linear(linear, reader)
        vectors = (weight for weight in model.weights if isinstance(weight, Vector))
        self.vectors = {vector: placer.tensor(np.concatenate(reader.vectors(vector))) for vector in vectors}
        self.tables = {table: placer.table(reader.table(table)) for table in model.tables}
        cases: dict[str, list[tuple[Any, ...]]] = {}
        for name, *sizes in dict.fromkeys(self._kernel_cases()):
            cases.setdefault(name, []).append(tuple(sizes))
        trials = Trials(self.device, self.dtype)
        self.kernels = {name: verified(name, trials.of(name, all_sizes)) for name, all_sizes in cases.items()}
        syncing = {*_SYNCING, *("matmul" for linear in model.linears if linear.num_experts)}
        self.can_be_captured = all(is_triton(kernel) for name, kernel in self.kernels.items() if name in syncing)

    def new_caches(self, sizes: Capabilities) -> dict[str, tuple[Tensor, Tensor]]:
        """Each layer's keys and values, or the states of its convolution and of its heads."""
        new_cache = self._new_cache if self.model.is_causal else functools.cache(self._new_cache)  # Then layers share.
        return {name: new_cache(cache, sizes) for name, cache in self.model.caches.items()}

    def place_adapter(self, tuning: Tuning) -> PlacedAdapter:
        model, changes = self.model, changes_to(self._base, tuning)
        replaced = {model.embedding: changes.embedding, model.lm_head: changes.head}
        return PlacedAdapter(
            {linear: self._place_factors(fused) for linear, fused in fuse(model, changes.in_blocks).items()},
            {linear: self._place_rows(linear, dense) for linear, dense in replaced.items() if dense},
        )

    def _place_factors(self, fused: Fused) -> PlacedFactors:
        a, b = (self.placer.tensor(factor, self.dtype).T for factor in (fused.a, np.concatenate(fused.bs)))
        scales, shifts = (self.placer.tensor(np.concatenate(each)) for each in (fused.scales, fused.shifts))
        return PlacedFactors(a, b, None if fused.is_plain else (scales, shifts))

    def _place_rows(self, linear: Linear, dense: Dense) -> tuple[Tensor, Tensor]:
        weight, bias = (self.placer.tensor(array[linear.parts[0].index], self.dtype) for array in dense)
        return weight, bias

    def _as_stored(self, cache: Cache) -> Cache:
        return cache if isinstance(cache, Recurrent) else replace(cache, head_size=cache.head_size + self._tail)

    def _new_cache(self, cache: Cache, sizes: Capabilities) -> tuple[Tensor, Tensor]:
        if isinstance(cache, Recurrent):
            shapes = (cache.conv_width, cache.num_channels), (cache.num_value_heads, cache.key_size, cache.value_size)
            conv_states, states = (torch.empty(sizes.states.num_blocks, *shape, device=self.device) for shape in shapes)
            return conv_states, states
        num_slots = (sizes.window_blocks.num_blocks if cache.window else sizes.num_blocks) * BLOCK_SIZE
        num_slots += bool(self._tail)  # The last takes the padding rows' writes.
        shape = 1 + cache.has_values, cache.num_kv_heads, num_slots, cache.head_size + self._tail
        stores = torch.empty(shape, dtype=self._cache_dtype, device=self.device)
        return stores[0], stores[-1]

    def _kernel_cases(self) -> Iterator[tuple[Any, ...]]:
        """The name of each kernel that the model needs, with the sizes for its trials."""
        model = self.model
        gains, norms = [None, *(block.gain for block in model.blocks)], [*(block.norm for block in model.blocks), True]
        for gain, norm in zip(gains, norms, strict=True):
            yield "add_and_norm", model.norm.size, bool(gain), bool(norm)
        yield "norm", model.norm.size
        for linear, matrix in self.matrices.items():
            if linear.is_gated:
                yield "gate", linear.parts[0].num_rows
            if not matrix.is_plain:
                parts = (None if part is None else (part.shape, part.dtype) for part in matrix[:3])
                yield "matmul", linear.num_own_inputs if matrix.order is None else len(matrix.order), *parts
        for layer in (block.layer for block in model.blocks):
            if isinstance(layer, Attention):
                heads = Heads(layer.heads.num_heads, layer.heads.num_kv_heads, layer.head_size, layer.head_size)
                yield "attend", heads, self._cache_dtype, layer.softcap, (), layer.has_sinks
                stored = heads if layer.cache else replace(heads, num_kv=0)
                yield "rope_and_store", stored, bool(layer.qk_norms), layer.norms_values, layer.heads.has_values
            elif isinstance(layer, GatedConvolution):
                yield "convolve", layer.cache.num_channels, layer.conv_width, layer.has_conv_bias, False
            elif isinstance(layer, GatedDeltaNet | Mamba2):
                own, is_mamba = layer.cache, isinstance(layer, Mamba2)
                sizes = own.num_key_heads, own.num_value_heads, own.key_size, own.value_size
                yield "convolve", own.num_channels, own.conv_width, getattr(layer, "has_conv_bias", False), True
                yield "selective_scan" if is_mamba else "delta_rule", *sizes
                if not is_mamba:
                    yield "gated_norm", own.num_value_heads, own.value_size
