"""Records a model's forward pass as operations of the CPU kernels."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.backends.native.cpu.batch import CpuBatch
from headrace.backends.native.cpu.weights import PackedWeights
from headrace.contracts.runner import MAX_LOGIT_ROWS, Capabilities
from headrace.kernels.cpu import attention, delta_net, elementwise
from headrace.kernels.cpu.experts import Routing
from headrace.kernels.cpu.formats import FP32, GROUP, Inputs, WeightFormat
from headrace.kernels.cpu.gather import gather
from headrace.kernels.cpu.kv_cache import KvCache
from headrace.kernels.cpu.linear import gated_linear, linear
from headrace.kernels.cpu.lora import NO_SITE, Site
from headrace.kernels.cpu.matrix import Matrix
from headrace.kernels.cpu.memory import allocate
from headrace.kernels.cpu.norm import add_and_norm
from headrace.kernels.cpu.program import Operation
from headrace.kernels.cpu.rope import rope_and_store, rope_angles
from headrace.layers.attention import Attention
from headrace.layers.delta_net import GatedDeltaNet
from headrace.layers.mlp import Activation
from headrace.layers.model import Model
from headrace.layers.moe import MixtureOfExperts
from headrace.layers.norm import RMSNorm
from headrace.layers.rope import Rope
from headrace.layers.weights import Linear

Floats = NDArray[np.float32]


@dataclass(eq=False, slots=True)
class _Deferred:
    """A matmul's activations. The operation that packs them is recorded once a matmul has chosen their format."""

    num_groups: int
    write: Callable[[Inputs], Operation]
    written: Inputs | None = None


class Cut(NamedTuple):
    """A point between two operations at which rows whose logits are not needed can be dropped."""

    num_before: int
    arrays: list[Floats]  # The buffers that carry rows across this point.


class CpuOps:
    """Owns the caches, and the buffers that the operations work on. All blocks share the buffers."""

    def __init__(
        self, model: Model, weights: PackedWeights, sizes: Capabilities, cache_format: WeightFormat, num_threads: int
    ) -> None:
        self.operations: list[Operation] = []
        self.cuts: list[Cut] = []  # The cuts since the last write to a cache.
        self.batch = CpuBatch(sizes, weights.input_format)
        self.hidden, self.embedded = allocate((2, sizes.max_step_tokens, weights.matrix(model.embedding).num_columns))
        self._weights, self._sizes, self._cache_format, self._num_threads = weights, sizes, cache_format, num_threads
        self._sites = {target: self.batch.segments.site(number) for number, target in enumerate(model.lora_targets)}
        self._angles: dict[Rope, Floats] = {}
        self._routing: Routing | None = None
        self._buffers: dict[object, Any] = {}
        self._num_in_use: Counter[object] = Counter()  # How many buffers of each kind the current block uses.

    def embed(self, embedding: Linear) -> Floats:
        """The runner fills these rows, and clears `hidden`, before each run."""
        return np.asarray(self.embedded)

    def add_and_norm(self, update: Floats, update_norm: RMSNorm | None, update_scale: float, norm: RMSNorm) -> Any:
        self.cuts.append(Cut(len(self.operations), [self.hidden, update]))
        self._num_in_use.clear()  # This runs before any of the block's operations can overwrite `update`.
        update_weight = self._weights.vector(update_norm.weight) if update_norm else None
        arguments = self.hidden, update, update_weight, update_scale, self._weights.vector(norm.weight), norm.epsilon
        return _Deferred(self.hidden.shape[1] // GROUP, partial(add_and_norm, *arguments))

    def matmul(self, weight: Linear, x: _Deferred) -> Floats:
        matrix, inputs, site = self._operands(weight, x)
        out: Floats = self._buffer(allocate, (self._max_rows, matrix.num_panels * GROUP))
        self.operations.append(linear(matrix, inputs, out, self._num_threads, site, self._spans))
        return out

    def gated_matmul(self, weight: Linear, x: _Deferred, activation: Activation) -> _Deferred:
        matrix, inputs, site = self._operands(weight, x)
        options = {"num_threads": self._num_threads, "site": site, "spans": self._spans, "activation": activation}
        return _Deferred(matrix.num_panels // 2, partial(gated_linear, matrix, inputs, **options))

    def attend(self, layer: Attention, qkv: Floats, gate: Floats | None) -> _Deferred:
        layout, pool = self.batch.layout_for(layer.window)
        cache = KvCache(self._cache_format, layer.cache.num_heads, layer.cache.num_kv_heads, layer.head_size, pool)
        if layer.rope not in self._angles:
            self._angles[layer.rope] = angles = allocate((self._max_rows, cache.padded_head_size))
            self.operations.append(rope_angles(layout, layer.rope.table(self._sizes.max_model_len), angles))
        norm_weights = self._weights.vector(layer.qk_norm_weights) if layer.qk_norm_weights else None
        epsilon = layer.qk_norms[0].epsilon if layer.qk_norms else 0
        self.operations.append(rope_and_store(qkv, self._angles[layer.rope], layout, cache, norm_weights, epsilon))
        self.cuts = [Cut(len(self.operations), [self.hidden, qkv, *([] if gate is None else [gate])])]
        write = partial(attention.attend, qkv, gate, layout, cache, layer.scale, layer.window, layer.softcap)
        return _Deferred(layer.cache.num_heads * cache.padded_head_size // GROUP, write)

    def delta_rule(self, layer: GatedDeltaNet, qkvz: Floats, ba: Floats) -> _Deferred:
        self.cuts, own = [], layer.cache
        shape = delta_net.Shape(own.num_key_heads, own.num_value_heads, own.key_size, own.value_size, own.conv_width)
        weights = [self._weights.vector(vector) for vector in (layer.conv, layer.decay, layer.norm_weight)]
        write = partial(delta_net.delta_rule, qkvz, ba, self.batch.states, shape, weights, layer.epsilon)
        return _Deferred(own.num_value_heads * own.padded(GROUP).value_size // GROUP, write)

    def dispatch(self, layer: MixtureOfExperts, scores: Floats, x: _Deferred) -> _Deferred:
        counts = layer.num_experts, layer.num_active, layer.renormalises
        routing = self._routing = self._buffer(Routing, self._weights.input_format, self._max_rows, *counts)
        self.batch.routings.add(routing)
        self.operations += routing.choose(scores)
        normed = self._written(x, FP32)
        return _Deferred(x.num_groups, partial(gather, normed, spans=routing.spans, sources=routing.sources))

    def combine(self, results: Floats) -> Floats:
        routing, self._routing = self._routing, None
        assert routing
        out: Floats = self._buffer(allocate, self.hidden.shape)
        self.operations.append(routing.combine(results, out))
        return out

    def add_gated(self, total: Floats, addend: Floats, gate: Floats) -> Floats:
        self.operations.append(elementwise.add_gated(total, addend, gate))
        return total

    def all_reduce(self, part: Floats) -> Floats:
        return part

    def logits(self, lm_head: Linear, x: _Deferred, softcap: float | None) -> Floats:
        matrix, inputs, _ = self._operands(lm_head, x)
        out = allocate((MAX_LOGIT_ROWS, matrix.num_panels * GROUP))
        self.operations.append(linear(matrix, inputs, out, self._num_threads))
        self.operations += [elementwise.softcap(out, softcap)] if softcap else []
        return out

    @property
    def _max_rows(self) -> int:
        return self._routing.max_slots if self._routing else self._sizes.max_step_tokens

    @property
    def _spans(self) -> Any:
        return self._routing.spans if self._routing else None

    def _operands(self, weight: Linear, x: _Deferred) -> tuple[Matrix, Inputs, Site]:
        """Records what precedes a matmul: packing its activations, and LoRA's shrink."""
        matrix = self._weights.matrix(weight)
        inputs = self._written(x, matrix.form if matrix.order is None else FP32)
        if matrix.order is not None or inputs.form != matrix.form.wide:
            if inputs.form != FP32:
                raise ValueError(f"{weight.parts[0].name} is quantised unlike another projection of the same input")
            floats, inputs = inputs, self._buffer(Inputs, matrix.form.wide, self._max_rows, matrix.num_groups)
            self.operations.append(gather(floats, inputs, matrix.order, self._spans))
        if site := self._sites.get(weight):
            self.operations.append(self.batch.segments.shrink(site, inputs))
        return matrix, inputs, site or NO_SITE

    def _written(self, x: _Deferred, form: WeightFormat) -> Inputs:
        """The activations, packed for `form` unless an earlier matmul has already had them packed."""
        if x.written is None:
            x.written = inputs = self._buffer(Inputs, form.wide, self._max_rows, x.num_groups)
            self.operations.append(x.write(inputs))
        assert x.written
        return x.written

    def _buffer(self, make: Callable[..., Any], *arguments: Any) -> Any:
        """A buffer that nothing else in the current block uses."""
        kind = make, *arguments
        self._num_in_use[kind] += 1
        if (key := (kind, self._num_in_use[kind])) not in self._buffers:
            self._buffers[key] = make(*arguments)
        return self._buffers[key]
