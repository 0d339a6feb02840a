"""Records a model's forward pass as operations of the CPU kernels."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.backends.native.cpu.batch import CpuBatch
from headrace.backends.native.cpu.weights import PackedWeights
from headrace.contracts.runner import MAX_LOGIT_ROWS, Capabilities, Chunk, given_rows
from headrace.kernels.cpu import attention, delta_net, elementwise, mamba
from headrace.kernels.cpu.activation import pack_rows
from headrace.kernels.cpu.convolution import convolve
from headrace.kernels.cpu.experts import RoutingTables
from headrace.kernels.cpu.formats import FP32, GROUP, Inputs, WeightFormat
from headrace.kernels.cpu.gather import gather
from headrace.kernels.cpu.kv_cache import KvCache
from headrace.kernels.cpu.linear import gated_linear, linear
from headrace.kernels.cpu.lora import NO_SITE, Site
from headrace.kernels.cpu.matrix import Matrix
from headrace.kernels.cpu.memory import allocate, round_up
from headrace.kernels.cpu.norm import add_and_norm, rms_norm
from headrace.kernels.cpu.program import Operation
from headrace.kernels.cpu.rope import rope_and_store, rope_angles
from headrace.layers.attention import Attention
from headrace.layers.convolution import GatedConvolution
from headrace.layers.delta_net import GatedDeltaNet
from headrace.layers.latent_attention import LatentAttention
from headrace.layers.mamba import Mamba2
from headrace.layers.mlp import Activation
from headrace.layers.model import Model
from headrace.layers.moe import MixtureOfExperts
from headrace.layers.norm import LayerNorm, RMSNorm
from headrace.layers.ops import Residual
from headrace.layers.rope import Rope
from headrace.layers.weights import Linear, Table

Floats = NDArray[np.float32]

_PLAIN = FP32, id(None)


@dataclass(eq=False, slots=True)
class _Deferred:
    """A matmul's activations. The operation that packs them is recorded once a matmul has chosen their format."""

    num_groups: int
    write: Callable[[Inputs], Operation]
    written: dict[tuple[WeightFormat, int], Inputs] = field(default_factory=dict)  # By format and order.
    operation: Operation | None = None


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
        self.batch = CpuBatch(sizes, weights.input_format, num_threads)
        self._embedding, self._hidden_size = weights.matrix(model.embedding), model.norm.size
        self.hidden, self.embedded = allocate((2, sizes.max_step_tokens, self._embedding.num_columns))
        self._looked_up = {  # [row, slice, dimension], with each slice's rows together in memory.
            table: allocate((table.num_slices, len(self.hidden), round_up(table.slice_size, GROUP))).swapaxes(0, 1)
            for table in model.tables
        }
        self._additions = allocate((len(model.additions), *self.hidden.shape))
        self._embedding_scale, self._is_causal = model.embedding_scale, model.is_causal
        self._weights, self._sizes, self._cache_format, self._num_threads = weights, sizes, cache_format, num_threads
        self._sites = {target: self.batch.segments.site(number) for number, target in enumerate(model.lora_targets)}
        self._kv_caches: dict[str, KvCache] = {}
        self._blocks: tuple[list[Any], list[Any]] = [], []
        self._angles: dict[tuple[Rope, int], Floats] = {}
        self._routing: RoutingTables | None = None
        self._buffers: dict[object, Any] = {}
        self._num_in_use: Counter[object] = Counter()  # How many buffers of each kind the current block uses.

    @property
    def cache_arrays(self) -> list[list[Any]]:
        """For the full, the window and the recurrent group: each layer's cache, indexed by block."""
        return [*self._blocks, [operation.states for operation in self.operations if operation.states is not None]]

    def set_tokens(self, token_ids: NDArray[np.int32]) -> None:
        """Does the lookups, before a run."""
        count = len(token_ids)
        self.embedded[:count], self.hidden[:count] = self._embedding.rows(token_ids), 0
        for table, slices in self._looked_up.items():
            rows = self._weights.table(table).rows(token_ids)
            slices[:count, :, : table.slice_size] = rows.reshape(count, -1, table.slice_size)

    def set_given(self, batch: Sequence[Chunk], num_rows: int) -> None:
        """After `set_tokens`."""
        size, self._additions[:, :num_rows] = self._hidden_size, 0
        for rows, embeddings, additions in given_rows(batch, size):
            if embeddings is not None:
                self.embedded[rows, :size] = embeddings / self._embedding_scale
            if additions is not None:
                self._additions[:, rows, :size] = additions.swapaxes(0, 1)

    def embed(self, embedding: Linear) -> Floats:
        return np.asarray(self.embedded)

    def look_up(self, table: Table, number: int) -> Floats:
        return self._looked_up[table][:, number]

    def add_and_norm(self, update: Floats, residual: Residual, norm: RMSNorm | None) -> _Deferred:
        self.cuts.append(self._cut(update))
        self._num_in_use.clear()  # This runs before any of the block's operations can overwrite `update`.
        vector, norms = self._weights.vector, (residual.norm, norm)
        update_weight, weight = (vector(own.weight if own else None) for own in norms)
        gain, epsilon = vector(residual.gain)[0] if residual.gain else 1, next((own.epsilon for own in norms if own), 0)
        arguments = self.hidden, update, update_weight, residual.scale, gain, weight, self._hidden_size, epsilon
        options = {"bias": vector(norm.bias), "keeps": norm.is_kept} if norm else {}
        write = partial(add_and_norm, *arguments, centers=isinstance(norm, LayerNorm), **options)
        return _Deferred(self.hidden.shape[1] // GROUP, write)

    def norm(self, rows: Floats, norm: RMSNorm) -> Floats:
        out = self._floats(rows.shape[1])
        self.operations.append(rms_norm(rows, self._weights.vector(norm.weight), norm.size, norm.epsilon, out))
        return out

    def add(self, total: Floats, addend: Floats, scale: float = 1.0, gate: Floats | None = None) -> Floats:
        self.operations.append(elementwise.add(total, addend, scale, gate))
        return total

    def add_given(self, total: Floats, number: int) -> Floats:
        return self.add(total, self._additions[number])

    def matmul(self, weight: Linear, x: _Deferred | Floats) -> Floats:
        x, matrices, first_panel = self._as_deferred(x), self._weights.matrices(weight), 0
        out, site = self._floats(sum(matrix.num_panels for matrix in matrices) * GROUP), self._site(weight, x)
        for matrix in matrices:
            inputs = self._inputs(x, matrix.form, matrix.order)
            self.operations.append(linear(matrix, inputs, out, self._num_threads, site, self._spans, first_panel))
            first_panel += matrix.num_panels
        return out

    def gated_matmul(self, weight: Linear, x: _Deferred, activation: Activation) -> _Deferred:
        matrix, site = self._weights.matrix(weight), self._site(weight, x)
        inputs = self._inputs(x, matrix.form, matrix.order)
        options = {"num_threads": self._num_threads, "site": site, "spans": self._spans, "activation": activation}
        write = partial(gated_linear, matrix, inputs, is_gated=weight.is_gated, **options)
        return _Deferred(matrix.num_panels // (1 + weight.is_gated), write)

    def activate(self, gate: Floats, up: Floats, activation: Activation) -> _Deferred:
        return self._deferred(gate, up=up, activation=activation)

    def squared_relu(self, rows: Floats) -> _Deferred:
        return self._deferred(rows, is_squared_relu=True)

    def attend(self, layer: Attention, qkv: Floats, gate: Floats | None) -> _Deferred:
        (layout, pool), heads = self.batch.layout_for(layer.window), layer.heads
        if layer.cache:
            shape = self._cache_format, heads.num_heads, heads.num_kv_heads, heads.head_size, pool, heads.has_values
            self._kv_caches[layer.name] = KvCache(*shape) if self._is_causal else self._buffer(KvCache, *shape)
            self._blocks[bool(layer.window)].append(self._kv_caches[layer.name].blocks.swapaxes(0, 1))
        cache = self._kv_caches[layer.kv_source or layer.name]
        # Rows may have been dropped since the last write, so a layer that only reads needs new angles.
        if (key := (layer.rope, 0 if layer.cache else len(self._kv_caches))) not in self._angles:
            self._angles[key] = angles = allocate((self._max_rows, cache.padded_head_size))
            self.operations.append(rope_angles(layout, layer.rope.table(self._sizes.max_model_len), angles))
        norms = self._weights.vector(layer.qk_norm_weights), layer.qk_norms[0].epsilon if layer.qk_norms else 0
        self.operations.append(rope_and_store(qkv, self._angles[key], layout, cache, *norms, layer.norms_values))
        if layer.cache:
            self.cuts = [self._cut(qkv, *([] if gate is None else [gate]))]
        options = {"sinks": self._weights.vector(layer.sinks), "query_growth": layer.query_growth}
        places = layout, cache, self._buffer(allocate, attention.partials_shape(layout, cache))
        write = partial(attention.attend, qkv, gate, *places, layer.scale, layer.window, layer.softcap, **options)
        return _Deferred(heads.num_heads * cache.padded_head_size // GROUP, write)

    def join_latents(
        self, layer: LatentAttention, queries: tuple[Floats, Floats], key: tuple[Floats, Floats]
    ) -> Floats:
        sizes, pieces = (layer.rope.rotary_size // 2, layer.latent_size // 2), []
        for (latents, rotaries), count in ((queries, layer.heads.num_heads), (key, 1)):
            for half in range(2 * count):
                sources = zip((rotaries, latents), sizes, strict=True)
                pieces += [(array, range(half * size, (half + 1) * size)) for array, size in sources]
        out = self._floats((layer.heads.num_heads + 1) * layer.head_size)
        self.operations.append(elementwise.copy_columns(out, pieces))
        return out

    def delta_rule(self, layer: GatedDeltaNet, qkvz: Floats, ba: Floats) -> _Deferred:
        self.cuts, own = [], layer.cache
        shape = delta_net.Shape(own.num_key_heads, own.num_value_heads, own.key_size, own.value_size, own.conv_width)
        weights = [self._weights.vector(vector) for vector in (layer.conv, layer.decay, layer.norm_weight)]
        write = partial(delta_net.delta_rule, qkvz, ba, self.batch.states, shape, weights, layer.epsilon)
        return _Deferred(own.num_value_heads * own.padded(GROUP).value_size // GROUP, write)

    def selective_scan(self, layer: Mamba2, projected: Floats) -> Floats:
        own, vector = layer.cache.padded(GROUP), self._weights.vector
        convolved, out = self._convolve(layer, projected), self._floats(own.num_value_heads * own.value_size)
        sizes = own.num_key_heads, own.num_value_heads, own.key_size, own.value_size
        arguments = self.batch.states, sizes, vector(layer.scalars), layer.dt_limits
        self.operations.append(mamba.selective_scan(convolved, projected, *arguments, out))
        weight, width = vector(layer.norm_weight), layer.num_heads * layer.head_size
        self.operations.append(rms_norm(out, weight, width, layer.epsilon, out, layer.num_norm_groups))
        return out

    def gated_convolution(self, layer: GatedConvolution, projected: Floats) -> Floats:
        return self._convolve(layer, projected)

    def dispatch(self, layer: MixtureOfExperts, scores: Floats, x: _Deferred | Floats) -> _Deferred:
        normed, vector = self._inputs(self._as_deferred(x), FP32), self._weights.vector
        form, rules = self._weights.matrix(layer.experts.down).form.wide, asdict(layer.routing)
        counts = layer.routing.num_experts, layer.routing.num_active
        routing = self._routing = self._buffer(RoutingTables, form, self._max_rows, *counts)
        self.batch.routings.add(routing)
        rules |= {"choice_bias": vector(layer.choice_bias), "expert_scales": vector(layer.expert_scales)}
        self.operations += routing.choose(scores, rules)
        return _Deferred(normed.num_groups, partial(gather, normed, spans=routing.spans, sources=routing.sources))

    def combine(self, results: Floats) -> Floats:
        routing, self._routing = self._routing, None
        assert routing
        out = self._floats(results.shape[1])
        self.operations.append(routing.combine(results, out))
        return out

    def all_reduce(self, part: Floats) -> Floats:
        return part

    def logits(self, lm_head: Linear, x: _Deferred, softcap: float | None) -> Floats:
        matrix = self._weights.matrix(lm_head)
        self._head_inputs, self._softcap = self._inputs(x, matrix.form, matrix.order), softcap
        operations, out = self.head(matrix)
        self.operations += operations
        return out

    def states(self, x: _Deferred) -> Floats:
        self._inputs(x, FP32)
        return np.asarray(self.hidden)

    def head(self, matrix: Matrix) -> tuple[list[Operation], Floats]:
        """The operations that give the logits by that matrix, which may be an adapter's."""
        out = allocate((MAX_LOGIT_ROWS, matrix.num_panels * GROUP))
        capping = [elementwise.softcap(out, self._softcap)] if self._softcap else []
        return [linear(matrix, self._head_inputs, out, self._num_threads), *capping], out

    @property
    def _max_rows(self) -> int:
        return self._routing.max_slots if self._routing else self._sizes.max_step_tokens

    @property
    def _spans(self) -> Any:
        return self._routing.spans if self._routing else None

    def _cut(self, *arrays: Floats) -> Cut:
        lasting = [self.embedded, *self._looked_up.values()] if self._looked_up else []
        return Cut(len(self.operations), [self.hidden, *arrays, *lasting, *self._additions])

    def _convolve(self, layer: Mamba2 | GatedConvolution, rows: Floats) -> Floats:
        self.cuts, weight, bias = [], self._weights.vector(layer.conv), self._weights.vector(layer.conv_bias)
        out, is_gated = self._floats(len(weight)), isinstance(layer, GatedConvolution)
        self.operations.append(convolve(rows, self.batch.states, weight, bias, is_gated, out))
        return out

    def _deferred(self, rows: Floats, **options: Any) -> _Deferred:
        return _Deferred(rows.shape[1] // GROUP, partial(pack_rows, rows, spans=self._spans, **options))

    def _as_deferred(self, x: _Deferred | Floats) -> _Deferred:
        return x if isinstance(x, _Deferred) else self._deferred(x)

    def _site(self, weight: Linear, x: _Deferred) -> Site:
        """Records LoRA's shrink, if adapters may target the matmul."""
        if site := self._sites.get(weight):
            inputs = self._inputs(x, self._weights.input_format, self._weights.matrix(weight).order)
            self.operations.append(self.batch.segments.shrink(site, inputs))
        return site or NO_SITE

    def _inputs(self, x: _Deferred, form: WeightFormat, order: NDArray[np.int32] | None = None) -> Inputs:
        """The activations for a matmul in that format. If two formats are needed, both are made from float32."""
        if (key := (form.wide, id(order))) not in x.written:
            num_groups = x.num_groups if order is None else len(order) // GROUP
            inputs = self._buffer(Inputs, form.wide, self._max_rows, num_groups)
            if not x.written and order is None:
                x.operation = x.write(inputs)
                self.operations.append(x.operation)
            elif key == _PLAIN:
                self._write_floats_first(x, inputs)
            else:
                self.operations.append(gather(self._inputs(x, FP32), inputs, order, self._spans))
            x.written[key] = inputs
        return x.written[key]

    def _write_floats_first(self, x: _Deferred, floats: Inputs) -> None:
        """Rewrites what has been recorded, since the operation that writes `x` may run only once."""
        place = next(number for number, operation in enumerate(self.operations) if operation is x.operation)
        (packed,) = x.written.values()
        self.operations[place : place + 1] = x.write(floats), gather(floats, packed, None, self._spans)
        self.cuts = [cut._replace(num_before=cut.num_before + (cut.num_before > place)) for cut in self.cuts]

    def _floats(self, width: int) -> Floats:
        rows: Floats = self._buffer(allocate, (self._max_rows, width))
        return rows

    def _buffer(self, make: Callable[..., Any], *arguments: Any) -> Any:
        """A buffer that nothing else in the current block uses."""
        kind = make, *arguments
        self._num_in_use[kind] += 1
        if (key := (kind, self._num_in_use[kind])) not in self._buffers:
            self._buffers[key] = make(*arguments)
        return self._buffers[key]
