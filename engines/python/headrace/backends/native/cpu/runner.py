"""Runs a model on the CPU. A decode step is one native call."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from headrace.backends.native.cpu.adapters import CpuAdapter, pack_changes
from headrace.backends.native.cpu.ops import CpuOps
from headrace.backends.native.cpu.weights import PackedWeights
from headrace.backends.native.lora import changes_to
from headrace.checkpoints.lora_changes import Base
from headrace.contracts.adapter import Tuning
from headrace.contracts.runner import Capabilities, Chunk, Logits, adapter_spans, logit_spans
from headrace.contracts.tokenizer import Tokenizer
from headrace.kernels.cpu.formats import WeightFormat
from headrace.kernels.cpu.jit import kernels_key
from headrace.kernels.cpu.linear import chain
from headrace.kernels.cpu.program import Counts, Program, Threads
from headrace.layers.model import Model


class CpuRunner:
    """All rows run up to the last cache write (`body`). Only rows whose logits are needed run the rest."""

    def __init__(
        self,
        model: Model,
        weights: PackedWeights,
        base: Base,
        tokenizer: Tokenizer,
        capabilities: Capabilities,
        cache_format: WeightFormat,
        threads: Threads,
    ) -> None:
        self.tokenizer = tokenizer
        self.capabilities = capabilities
        self.vocab_size = model.vocab_size
        self.weights = weights
        self._model, self._base, self._threads = model, base, threads
        self._ops = ops = CpuOps(model, weights, capabilities, cache_format, threads.count)
        width = model.vocab_size if model.has_lm_head else model.norm.size
        self._logits: Logits = model.logits(ops, model.forward(ops))[:, :width]
        self._cache_arrays = ops.cache_arrays
        self._cached, self._head_cut = ops.cuts[0], ops.cuts[-1]
        chain(ops.operations, threads.count)
        self.whole = Program(ops.operations, threads)
        self.body = self.whole.part(0, self._cached.num_before)
        self._tail = self.whole.part(self._cached.num_before, self._head_cut.num_before)
        self._head = self.whole.part(self._head_cut.num_before, len(ops.operations))

    def pack_adapter(self, tuning: Tuning) -> CpuAdapter:
        return pack_changes(changes_to(self._base, tuning), self._model, self.weights, self._ops, self._threads)

    @property
    def cache_version(self) -> object:
        return kernels_key(), self._model.rope_bytes(self.capabilities.max_model_len)

    def read_block(self, kind: int, block_id: int) -> bytes:
        return b"".join(array[block_id].tobytes() for array in self._cache_arrays[kind])

    def write_block(self, kind: int, block_id: int, data: bytes) -> None:
        offset = 0
        for block in (array[block_id] for array in self._cache_arrays[kind]):
            block[:] = np.frombuffer(data, block.dtype, block.size, offset).reshape(block.shape)
            offset += block.nbytes

    def run(self, batch: Sequence[Chunk]) -> Iterator[Logits]:
        token_ids = np.array([token_id for chunk in batch for token_id in chunk.token_ids], np.int32)
        num_rows, ends = len(token_ids), accumulate(len(chunk.token_ids) for chunk in batch)
        wanted = [row for chunk, end in zip(batch, ends, strict=True) for row in range(end - chunk.num_logits, end)]
        self._ops.set_tokens(token_ids)
        for adapter, rows in adapter_spans(batch):
            if adapter.embedding:
                self._ops.embedded[rows] = adapter.embedding.rows(token_ids[rows])
        self._ops.set_given(batch, num_rows)
        if len(wanted) == num_rows <= len(self._logits):
            self.run_program(self.whole, batch)
            yield self._adapted_logits(batch, 0, num_rows)
            return
        self.run_program(self.body, batch)
        if not wanted:
            return
        for array in self._cached.arrays:
            array[: len(wanted)] = array[wanted]
        self.run_program(self._tail, [_wanted_part(chunk) for chunk in batch if chunk.num_logits])
        for first in range(0, len(wanted), len(self._logits)):
            count = min(len(self._logits), len(wanted) - first)
            for array in self._head_cut.arrays:
                array[:count] = array[first : first + count]
            self._head.run(Counts(count))
            yield self._adapted_logits(batch, first, count)

    def run_program(self, program: Program, batch: Sequence[Chunk]) -> None:
        program.run(self._ops.batch.fill(batch))

    def _adapted_logits(self, batch: Sequence[Chunk], first: int, count: int) -> Logits:
        """The logits that the head has just given, but for the rows of adapters that have heads of their own."""
        for adapter, rows in logit_spans(batch, slice(first, first + count)):
            if adapter.head:
                program, logits = adapter.head
                program.run(Counts(rows.stop))
                self._logits[rows] = logits[rows]
        return self._logits[:count]


def _wanted_part(chunk: Chunk) -> Chunk:
    length = len(chunk.token_ids)
    return replace(chunk.part(length - chunk.num_logits, length, chunk.num_logits), saved_states=())
