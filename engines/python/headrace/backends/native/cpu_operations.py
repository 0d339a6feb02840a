"""Writes a model's forward pass as operations of the CPU kernels."""

from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.backends.native.cpu_model import CpuModel
from headrace.backends.native.rope import Rotations
from headrace.backends.native.sites import Place
from headrace.contracts.runner import MAX_LOGIT_ROWS, Capabilities
from headrace.kernels.cpu.attention import attend
from headrace.kernels.cpu.experts import Routes
from headrace.kernels.cpu.formats import FP32, GROUP, Format, Inputs
from headrace.kernels.cpu.gather import gather
from headrace.kernels.cpu.kv_cache import KvCache
from headrace.kernels.cpu.layout import Layout
from headrace.kernels.cpu.linear import gated_linear, linear
from headrace.kernels.cpu.lora import Segments
from headrace.kernels.cpu.matrix import Matrix
from headrace.kernels.cpu.memory import allocate
from headrace.kernels.cpu.norm import add_and_norm, cap_logits
from headrace.kernels.cpu.program import Operation
from headrace.kernels.cpu.rotary import rotary_angles, rotate_and_store

_Producer = Callable[[Inputs], Iterator[Operation]]
"""Yields the operations that fill a product's inputs."""


class Operations:
    """Owns the arrays that they work on, which all layers share.

    The residual stream is hidden + delta: each block leaves its result in delta, and the next norm adds it.
    """

    def __init__(
        self, model: CpuModel, capabilities: Capabilities, cache_format: Format, rotations: Rotations, num_threads: int
    ) -> None:
        self._model, self._shape, self._rotations, self._num_threads = model, model.architecture, rotations, num_threads
        self._max_rows = max_rows = capabilities.max_step_tokens
        self.layout = Layout(max_rows, capabilities.max_sequences, capabilities.max_model_len)
        self.segments = Segments(model.form, max_rows)
        self.hidden, self.delta = allocate((2, max_rows, model.embedding.num_groups * GROUP))
        self.logits = allocate((MAX_LOGIT_ROWS, model.head.num_panels * GROUP))
        self._kv_cache = KvCache(cache_format, model.heads, len(model.layers), capabilities.num_blocks)
        self._qkv = allocate((max_rows, model.layers[0].qkv.num_panels * GROUP))
        self._angles = allocate((len(rotations.tables), max_rows, model.heads.padded_size))
        self._inputs: dict[object, Inputs] = {}
        if experts := self._shape.experts:
            self._routes = Routes(model.form, max_rows, experts.count, experts.num_active, experts.renormalises)
            self._scores = allocate((max_rows, -(-experts.count // GROUP) * GROUP))
            self._results = allocate((self._routes.max_slots, self.hidden.shape[1]))

    def angles(self) -> Iterator[Operation]:
        for table, out in zip(self._rotations.tables, self._angles, strict=True):
            yield rotary_angles(self.layout, *table, out)

    def layer(self, number: int) -> Iterator[Operation]:
        yield from self._project(number, first_panel=0)
        shape, layer, heads = self._shape, self._model.layers[number], self._model.heads

        def attention(out: Inputs) -> Iterator[Operation]:
            options = shape.score_scale, shape.windows[number], shape.score_cap
            yield attend(self._qkv, self.layout, self._kv_cache, number, *options, out)

        yield from self._product(number, Place.OUTPUT, attention, heads.num_query_groups, linear, self.delta)
        norm = partial(self._norm, layer.gains.attention_result, layer.gains.feed_forward)
        if layer.router:
            yield from self._experts(norm, layer.router, layer.gate_up, layer.down)
        else:
            gated = partial(gated_linear, activation=shape.activation)
            first = partial(self._product, number, Place.GATE_UP, norm, self._model.embedding.num_groups, gated)
            yield from self._product(number, Place.DOWN, first, layer.gate_up.num_panels // 2, linear, self.delta)

    def keys_and_values(self, number: int) -> Iterator[Operation]:
        """All that the last layer need do for a row whose logits nobody reads."""
        return self._project(number, first_panel=self._model.heads.num_query_groups)

    def head(self) -> Iterator[Operation]:
        model = self._model
        norm = partial(self._norm, model.layers[-1].gains.feed_forward_result, model.final_gain)
        inputs = yield from self._fill("head", model.head, norm, model.embedding.num_groups)
        yield linear(model.head, inputs, self.logits, self._num_threads)
        if self._shape.logit_cap:
            yield cap_logits(self.logits, self._shape.logit_cap)

    def _project(self, number: int, first_panel: int) -> Iterator[Operation]:
        model, gains = self._model, self._model.layers[number].gains
        earlier_gain = model.layers[number - 1].gains.feed_forward_result if number else None
        norm, product = partial(self._norm, earlier_gain, gains.attention), partial(linear, first_panel=first_panel)
        yield from self._product(number, Place.QKV, norm, model.embedding.num_groups, product, self._qkv)
        angles, epsilon = self._angles[self._rotations.by_layer[number]], self._shape.norm_epsilon
        yield rotate_and_store(self._qkv, angles, self.layout, self._kv_cache, number, gains.heads, epsilon)

    def _norm(
        self, result_gain: NDArray[np.float32] | None, gain: NDArray[np.float32], out: Inputs
    ) -> Iterator[Operation]:
        yield add_and_norm(
            self.hidden, self.delta, result_gain, self._shape.result_scale, gain, self._shape.norm_epsilon, out
        )

    def _product(
        self, layer: int, place: Place, producer: _Producer, num_groups: int, product: Any, out: Any
    ) -> Iterator[Operation]:
        matrix, site = self._model.layers[layer].products[place], self.segments.site(place.site(layer))
        inputs = yield from self._fill(place, matrix, producer, num_groups)
        yield self.segments.shrink(site, inputs)
        yield product(matrix, inputs, out, self._num_threads, site)

    def _fill(
        self, use: object, matrix: Matrix, producer: _Producer, num_groups: int, spans: Any = None
    ) -> Generator[Operation, None, Inputs]:
        """`num_groups` is how many the producer writes."""
        max_rows = self._max_rows if spans is None else self._routes.max_slots
        inputs = self._room(use, matrix.form, max_rows, matrix.num_groups)
        if matrix.order is None:
            yield from producer(inputs)
        else:
            yield from producer(plain := self._room((use, "plain"), FP32, max_rows, num_groups))
            yield gather(plain, inputs, matrix.order, spans)
        return inputs

    def _experts(self, norm: _Producer, router: Matrix, gate_up: Matrix, down: Matrix) -> Iterator[Operation]:
        routes, spans, num_threads = self._routes, self._routes.spans, self._num_threads
        normed = yield from self._fill("router", router, norm, router.num_groups)
        yield linear(router, normed, self._scores, num_threads)
        yield from routes.choose(self._scores)
        sent = self._room("sent", gate_up.form, routes.max_slots, gate_up.num_groups)
        yield gather(normed, sent, gate_up.order, spans, routes.sources)

        def gating(out: Inputs) -> Iterator[Operation]:
            yield gated_linear(gate_up, sent, out, num_threads, spans=spans, activation=self._shape.activation)

        gated = yield from self._fill("gated", down, gating, gate_up.num_panels // 2, spans)
        yield linear(down, gated, self._results, num_threads, spans=spans)
        yield routes.mix(self._results, self.delta)

    def _room(self, use: object, form: Format, max_rows: int, num_groups: int) -> Inputs:
        if (key := (use, form.wide, num_groups)) not in self._inputs:
            self._inputs[key] = Inputs(form, max_rows, num_groups)
        return self._inputs[key]
