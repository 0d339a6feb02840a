"""Runs a model on the CPU. A decode step is one native call."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from headrace.backends.native.cpu.ops import CpuOps
from headrace.backends.native.cpu.weights import PackedWeights
from headrace.contracts.adapter import Factors
from headrace.contracts.runner import MAX_LOGIT_ROWS, Capabilities, Chunk, Logits
from headrace.contracts.tokenizer import Tokenizer
from headrace.kernels.cpu.formats import WeightFormat
from headrace.kernels.cpu.lora import PackedAdapter
from headrace.kernels.cpu.program import Counts, Program, Threads
from headrace.layers.model import Model


class CpuRunner:
    """All rows run up to the last cache write (`body`). Only rows whose logits are needed run the rest."""

    def __init__(
        self,
        model: Model,
        weights: PackedWeights,
        tokenizer: Tokenizer,
        capabilities: Capabilities,
        cache_format: WeightFormat,
        threads: Threads,
    ) -> None:
        self.tokenizer = tokenizer
        self.capabilities = capabilities
        self.vocab_size = model.vocab_size
        self.weights = weights
        self._ops = ops = CpuOps(model, weights, capabilities, cache_format, threads.count)
        self._logits = model.logits(ops, model.forward(ops))[:, : model.vocab_size]
        self._cached, self._head_cut = ops.cuts[0], ops.cuts[-1]
        self.whole = Program(ops.operations, threads)
        self.body = self.whole.part(0, self._cached.num_before)
        self._tail = self.whole.part(self._cached.num_before, self._head_cut.num_before)
        self._head = self.whole.part(self._head_cut.num_before, len(ops.operations))

    def pack_adapter(self, factors: Factors) -> PackedAdapter:
        return self.weights.pack_adapter(factors)

    def run(self, batch: Sequence[Chunk]) -> Iterator[Logits]:
        token_ids = np.array([token_id for chunk in batch for token_id in chunk.token_ids], np.int32)
        num_rows, ends = len(token_ids), accumulate(len(chunk.token_ids) for chunk in batch)
        wanted = [row for chunk, end in zip(batch, ends, strict=True) for row in range(end - chunk.num_logits, end)]
        self._ops.set_tokens(token_ids)
        if len(wanted) == num_rows <= MAX_LOGIT_ROWS:
            self.run_program(self.whole, batch)
            yield self._logits[:num_rows]
            return
        self.run_program(self.body, batch)
        if not wanted:
            return
        for array in self._cached.arrays:
            array[: len(wanted)] = array[wanted]
        self.run_program(self._tail, [_wanted_part(chunk) for chunk in batch if chunk.num_logits])
        for first in range(0, len(wanted), MAX_LOGIT_ROWS):
            count = min(MAX_LOGIT_ROWS, len(wanted) - first)
            for array in self._head_cut.arrays:
                array[:count] = array[first : first + count]
            self._head.run(Counts(count))
            yield self._logits[:count]

    def run_program(self, program: Program, batch: Sequence[Chunk]) -> None:
        program.run(self._ops.batch.fill(batch))


def _wanted_part(chunk: Chunk) -> Chunk:
    start = chunk.end - chunk.num_logits
    return replace(chunk, token_ids=chunk.token_ids[-chunk.num_logits :], start=start, saved_states=())
