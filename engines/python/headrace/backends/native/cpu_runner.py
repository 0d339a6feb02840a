"""Runs a decoder on the CPU, as two programs of kernels: its layers, then its head."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.backends.native.cpu_adapter import pack_adapter
from headrace.backends.native.cpu_model import CpuModel
from headrace.contracts.adapter import Factors
from headrace.contracts.runner import MAX_LOGIT_ROWS, Capabilities, Chunk, Logits, logit_rows
from headrace.contracts.tokenizer import Tokenizer
from headrace.kernels.cpu.attention import attend
from headrace.kernels.cpu.formats import GROUP, Format
from headrace.kernels.cpu.kv_cache import KvCache
from headrace.kernels.cpu.layout import Layout
from headrace.kernels.cpu.linear import gated_linear, input_buffer, linear
from headrace.kernels.cpu.lora import PackedAdapter, Segments
from headrace.kernels.cpu.matrix import Matrix
from headrace.kernels.cpu.memory import allocate
from headrace.kernels.cpu.norm import add_and_norm
from headrace.kernels.cpu.program import Operation, Program, Threads
from headrace.kernels.cpu.rotary import rotary_angles, rotate_and_store


class CpuRunner:
    def __init__(
        self,
        model: CpuModel,
        tokenizer: Tokenizer,
        capabilities: Capabilities,
        cache_format: Format,
        rotation: tuple[NDArray[np.float32], float],
        threads: Threads,
    ) -> None:
        self.tokenizer = tokenizer
        self.capabilities = capabilities
        self.vocab_size = model.architecture.vocab_size
        self._model = model
        max_rows = capabilities.max_step_tokens
        self._layout = Layout(max_rows, capabilities.max_sequences, capabilities.max_model_len)
        self._segments = Segments(model.form, max_rows)
        # The residual stream is hidden + delta: each block leaves its result in delta, and the next norm adds it.
        self._hidden = allocate((max_rows, model.embedding.num_groups * GROUP))
        self._delta = allocate(self._hidden.shape)
        self._logit_rows = np.zeros(MAX_LOGIT_ROWS, np.int32)
        self._logits = allocate((MAX_LOGIT_ROWS, model.head.num_panels * GROUP))
        kv_cache = KvCache(cache_format, model.heads, len(model.layers), capabilities.num_blocks)
        self._layers = Program(list(self._layer_operations(kv_cache, rotation, threads.count)), threads)
        self._head = Program(list(self._head_operations(threads.count)), threads)

    def pack_adapter(self, factors: Factors) -> PackedAdapter:
        return pack_adapter(self._model, factors)

    def run(self, batch: Sequence[Chunk]) -> Iterator[Logits]:
        self._layout.fill(batch)
        self._segments.fill(batch)
        token_ids = np.array([token_id for chunk in batch for token_id in chunk.token_ids], np.int32)
        self._hidden[: len(token_ids)] = self._model.embedding.rows(token_ids)
        self._delta[: len(token_ids)] = 0
        self._layers.run(len(token_ids), self._layout.num_query_tiles, self._segments.count)
        for rows in logit_rows(batch):
            self._logit_rows[: len(rows)] = rows
            self._head.run(len(rows))
            yield self._logits[: len(rows), : self.vocab_size]

    def _layer_operations(
        self, kv_cache: KvCache, rotation: tuple[NDArray[np.float32], float], num_threads: int
    ) -> Iterator[Operation]:
        model, layout, hidden, delta = self._model, self._layout, self._hidden, self._delta
        form, shape, max_rows = model.form, model.architecture, len(hidden)
        every_row = np.arange(max_rows, dtype=np.int32)
        angles = allocate((max_rows, model.heads.padded_size))
        qkv = allocate((max_rows, model.layers[0].qkv.num_panels * GROUP))
        normed = input_buffer(form, max_rows, shape.hidden_size)
        attended = input_buffer(form, max_rows, model.heads.num_query * model.heads.padded_size)
        gated = input_buffer(form, max_rows, shape.intermediate_size)
        site_numbers = itertools.count()

        def adapted(product: Any, matrix: Matrix, inputs: Any, out: Any) -> Iterator[Operation]:
            site = self._segments.site(next(site_numbers))
            yield self._segments.shrink(site, inputs)
            yield product(matrix, inputs, out, num_threads, site)

        yield rotary_angles(layout, *rotation, angles)
        for number, (layer, window) in enumerate(zip(model.layers, shape.windows, strict=True)):
            yield add_and_norm(form, hidden, delta, every_row, layer.attention_gain, shape.norm_epsilon, normed)
            yield from adapted(linear, layer.qkv, normed, qkv)
            yield rotate_and_store(qkv, angles, layout, kv_cache, number, layer.head_gains, shape.norm_epsilon)
            yield attend(qkv, layout, kv_cache, number, window, form, attended)
            yield from adapted(linear, layer.output, attended, delta)
            yield add_and_norm(form, hidden, delta, every_row, layer.feed_forward_gain, shape.norm_epsilon, normed)
            yield from adapted(gated_linear, layer.gate_up, normed, gated)
            yield from adapted(linear, layer.down, gated, delta)

    def _head_operations(self, num_threads: int) -> Iterator[Operation]:
        model, epsilon = self._model, self._model.architecture.norm_epsilon
        normed = input_buffer(model.form, MAX_LOGIT_ROWS, model.architecture.hidden_size)
        yield add_and_norm(model.form, self._hidden, self._delta, self._logit_rows, model.final_gain, epsilon, normed)
        yield linear(model.head, normed, self._logits, num_threads)
