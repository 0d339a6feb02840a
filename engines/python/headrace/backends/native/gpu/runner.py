"""Runs a model on a GPU: from a CUDA graph if one fits the step, and otherwise eagerly."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from torch import Tensor

from headrace.backends.gpu_memory import least_of_ranks
from headrace.backends.native.gpu.graphs import Graphs
from headrace.backends.native.gpu.ops import GpuOps
from headrace.backends.native.gpu.placed import PlacedAdapter, PlacedModel
from headrace.contracts.adapter import Tuning
from headrace.contracts.runner import MAX_LOGIT_ROWS, Capabilities, Chunk, adapter_spans, logit_spans
from headrace.contracts.tokenizer import Tokenizer
from headrace.kernels.gpu.step import GpuStep
from headrace.layers.attention import Attention
from headrace.layers.model import Model

log = logging.getLogger(__name__)

_TOLERANCE = 0.1  # Relative to the logits' standard deviation. Padding changes the matmuls' order of summation.


class GpuRunner:
    def __init__(self, placed: PlacedModel, tokenizer: Tokenizer, capabilities: Capabilities) -> None:
        self.tokenizer = tokenizer
        self.capabilities = capabilities
        self.vocab_size = placed.model.vocab_size
        self.graphs: Graphs | None = None
        self.caches = placed.new_caches(capabilities)
        self._placed = placed
        ropes = {block.layer.rope for block in placed.model.blocks if isinstance(block.layer, Attention)}
        rope_tables = {rope: placed.placer.tensor(rope.table(capabilities.max_model_len)) for rope in ropes}
        self._ops_for = partial(GpuOps, placed, self.caches, rope_tables)

    def pack_adapter(self, tuning: Tuning) -> PlacedAdapter:
        return self._placed.place_adapter(tuning)

    def run(self, batch: Sequence[Chunk]) -> Iterator[Tensor]:
        if self.graphs and self.graphs.takes(batch):
            yield self.graphs.replay(batch)
            return
        model, step = self._placed.model, GpuStep(batch, self._placed.device)
        ops = self._ops_for(step, adapter_spans(batch))
        hidden_states, size = model.forward(ops)[step.wanted_rows], max(MAX_LOGIT_ROWS, self.capabilities.max_sequences)
        size = size if model.has_lm_head else len(step.positions)
        for first in range(0, len(hidden_states), size):
            ops.adapters = logit_spans(batch, rows := slice(first, first + size))
            yield model.logits(ops, hidden_states[rows])

    def use_graphs(self) -> None:
        """Call before the first step. All ranks decide together, since a graph pads the batch that they all-reduce."""
        if not self._on_all_ranks(self._placed.can_be_captured):
            return
        sizes = self.capabilities.max_sequences, self.capabilities.max_model_len
        # Not a bound method: a reference cycle would hold GPU memory until the next garbage collection.
        graphs = Graphs(partial(_decode, self._placed.model, self._ops_for), *sizes, self._placed.device)
        try:
            is_captured = graphs.capture()
        except Exception as error:
            log.warning("CUDA graphs could not be captured, so decoding is slower: %s", " ".join(str(error).split()))
            is_captured = False
        if self._on_all_ranks(is_captured) and self._on_all_ranks(self._agrees(graphs)):
            self.graphs = graphs

    def _agrees(self, graphs: Graphs) -> bool:
        """Compares graph and eager logits over two padded steps, which exposes a graph that reads stale inputs."""
        sizes = self.capabilities
        pools = [sizes.num_blocks, sizes.window_blocks.num_blocks, sizes.states.num_blocks // 2]
        count, results = min(3, sizes.max_sequences, *filter(None, pools)), []
        for position in range(min(2, sizes.max_model_len)):
            batch = [self._test_chunk(number, position) for number in range(count)]
            actual, expected = graphs.replay(batch).float(), next(self.run(batch)).float()
            results.append(bool(((actual - expected).std(1) <= _TOLERANCE * expected.std(1)).all()))
        if not all(results):
            log.warning("A CUDA graph failed its check, so decoding runs eagerly, and is slower")
        return all(results)

    def _test_chunk(self, number: int, position: int) -> Chunk:
        """A chunk that can run twice, since it does not overwrite the recurrent state that it reads."""
        token_id, saved = (5 + 7 * number + position) % self.vocab_size, (position + 1, 2 * number + position)
        return Chunk([token_id], position, [number], 1, state_id=2 * number, saved_states=[saved])

    def _on_all_ranks(self, holds: bool) -> bool:
        return bool(least_of_ranks([holds], self._placed.model.rank.world_size, self._placed.device)[0])


def _decode(model: Model, ops_for: Callable[[GpuStep], GpuOps], step: GpuStep) -> Tensor:
    ops = ops_for(step)
    logits: Tensor = model.logits(ops, model.forward(ops))
    return logits
