"""Runs a decoder on a GPU: from a graph where the step has one, and otherwise launch by launch."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from headrace.backends.gpu_memory import least_of_ranks
from headrace.backends.native.gpu_model import GpuModel, PackedAdapter
from headrace.backends.native.graphs import Graphs
from headrace.backends.native.rope import Rotations
from headrace.contracts.adapter import Factors
from headrace.contracts.runner import MAX_LOGIT_ROWS, Capabilities, Chunk, adapter_spans
from headrace.contracts.tokenizer import Tokenizer
from headrace.kernels.gpu.step import Step

log = logging.getLogger(__name__)

_TOLERANCE = 0.1  # Of the logits' spread. Padding changes the order of the products' sums.


class GpuRunner:
    def __init__(self, model: GpuModel, tokenizer: Tokenizer, capabilities: Capabilities, rotations: Rotations) -> None:
        self.tokenizer = tokenizer
        self.capabilities = capabilities
        self.vocab_size = model.architecture.vocab_size
        self.graphs: Graphs | None = None
        self._model = model
        self._cache = model.new_cache(capabilities.num_blocks)
        self._rotations = rotations._replace(tables=[(model.placer.tensor(e), scale) for e, scale in rotations.tables])

    def pack_adapter(self, factors: Factors) -> PackedAdapter:
        return self._model.pack_adapter(factors)

    def run(self, batch: Sequence[Chunk]) -> Iterator[Tensor]:
        if self.graphs and self.graphs.takes(batch):
            yield self.graphs.replay(batch)
            return
        step = Step(batch, self._model.device)
        states = self._model.forward(step, self._cache, self._rotations, adapter_spans(batch))[step.wanted_rows]
        if len(states):
            yield from map(
                self._model.logits, torch.split(states, max(MAX_LOGIT_ROWS, self.capabilities.max_sequences))
            )

    def use_graphs(self) -> None:
        """Only before the first step. The ranks decide together, since a graph pads the batch that they sum over."""
        if not self._on_all_ranks(self._model.can_be_captured):
            return
        sizes = self.capabilities.max_sequences, self.capabilities.max_model_len
        # Not a method: with a cycle the GPU's memory would stay taken until Python next collects.
        graphs = Graphs(partial(_decode, self._model, self._cache, self._rotations), *sizes, self._model.device)
        try:
            is_captured = graphs.capture()
        except Exception as error:
            log.warning("CUDA graphs could not be captured, so decoding is slower: %s", " ".join(str(error).split()))
            is_captured = False
        if self._on_all_ranks(is_captured) and self._on_all_ranks(self._agrees(graphs)):
            self.graphs = graphs

    def _agrees(self, graphs: Graphs) -> bool:
        """Over two padded steps, so that a graph that keeps its first inputs shows."""
        count = min(3, self.capabilities.max_sequences, self.capabilities.num_blocks)
        results = []
        for position in range(min(2, self.capabilities.max_model_len)):
            batch = [Chunk([(5 + 7 * n + position) % self.vocab_size], position, [n], 1) for n in range(count)]
            actual, expected = graphs.replay(batch).float(), next(self.run(batch)).float()
            results.append(bool(((actual - expected).std(1) <= _TOLERANCE * expected.std(1)).all()))
        if not all(results):
            log.warning("A CUDA graph failed its check, so decoding goes without, and is slower")
        return all(results)

    def _on_all_ranks(self, holds: bool) -> bool:
        return bool(least_of_ranks([holds], self._model.shard.num_ranks, self._model.device)[0])


def _decode(model: GpuModel, cache: Tensor, rotations: Rotations, step: Step) -> Tensor:
    return model.logits(model.forward(step, cache, rotations))
