"""Runs a decoder on the CPU, as programs of kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain

import numpy as np

from headrace.backends.native.cpu_adapter import pack_adapter
from headrace.backends.native.cpu_model import CpuModel
from headrace.backends.native.cpu_operations import Operations
from headrace.contracts.adapter import Factors
from headrace.contracts.runner import MAX_LOGIT_ROWS, Capabilities, Chunk, Logits
from headrace.contracts.tokenizer import Tokenizer
from headrace.kernels.cpu.lora import PackedAdapter
from headrace.kernels.cpu.program import Program, Threads


class CpuRunner:
    def __init__(
        self,
        model: CpuModel,
        tokenizer: Tokenizer,
        capabilities: Capabilities,
        operations: Operations,
        threads: Threads,
    ) -> None:
        self.tokenizer = tokenizer
        self.capabilities = capabilities
        self.vocab_size = model.architecture.vocab_size
        self.model = model
        self._operations = operations
        *earlier, last = ([*operations.layer(number)] for number in range(len(model.layers)))
        angles, head = [*operations.angles()], [*operations.head()]
        self.everything = Program([*angles, *chain(*earlier), *last, *head], threads)
        self.up_to_last_keys = Program([*angles, *chain(*earlier), *operations.keys_and_values(len(earlier))], threads)
        self._last_layer = Program([*angles, *last], threads)
        self._head = Program(head, threads)

    def pack_adapter(self, factors: Factors) -> PackedAdapter:
        return pack_adapter(self.model, factors)

    def run(self, batch: Sequence[Chunk]) -> Iterator[Logits]:
        operations, model = self._operations, self.model
        token_ids = np.array([token_id for chunk in batch for token_id in chunk.token_ids], np.int32)
        num_rows, ends = len(token_ids), accumulate(len(chunk.token_ids) for chunk in batch)
        wanted = [row for chunk, end in zip(batch, ends, strict=True) for row in range(end - chunk.num_logits, end)]
        np.multiply(
            model.embedding.rows(token_ids), model.architecture.embedding_scale, out=operations.hidden[:num_rows]
        )
        operations.delta[:num_rows] = 0
        if len(wanted) == num_rows <= MAX_LOGIT_ROWS:
            self.run_program(self.everything, batch)
            yield operations.logits[:num_rows, : self.vocab_size]
            return
        self.run_program(self.up_to_last_keys, batch)
        if not wanted:
            return
        operations.hidden[: len(wanted)], operations.delta[: len(wanted)] = operations.hidden[wanted], 0
        self.run_program(self._last_layer, [_tail(chunk) for chunk in batch if chunk.num_logits])
        for first in range(0, len(wanted), MAX_LOGIT_ROWS):
            count = min(MAX_LOGIT_ROWS, len(wanted) - first)
            for stream in (operations.hidden, operations.delta):
                stream[:count] = stream[first : first + count]
            self._head.run(count)
            yield operations.logits[:count, : self.vocab_size]

    def run_program(self, program: Program, batch: Sequence[Chunk]) -> None:
        layout, segments, experts = self._operations.layout, self._operations.segments, self.model.architecture.experts
        layout.fill(batch)
        segments.fill(batch)
        num_experts = min(experts.count, layout.num_rows * experts.num_active) if experts else 0
        program.run(layout.num_rows, layout.num_query_tiles, segments.count, num_experts)


def _tail(chunk: Chunk) -> Chunk:
    return replace(chunk, token_ids=chunk.token_ids[-chunk.num_logits :], start=chunk.end - chunk.num_logits)
