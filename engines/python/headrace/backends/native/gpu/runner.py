"""Runs a model on a GPU: from a CUDA graph if one fits the step, and otherwise eagerly."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from headrace.backends.gpu_memory import least_of_ranks
from headrace.backends.native.gpu.graphs import Graphs
from headrace.backends.native.gpu.ops import GpuOps
from headrace.backends.native.gpu.placed import PlacedAdapter, PlacedModel
from headrace.contracts.adapter import Tuning
from headrace.contracts.cache import FULL, RECURRENT, WINDOW
from headrace.contracts.runner import MAX_LOGIT_ROWS, Capabilities, Chunk, adapter_spans, logit_spans
from headrace.contracts.tokenizer import Tokenizer
from headrace.kernels.gpu.step import BLOCK_SIZE, GpuStep
from headrace.layers.attention import Attention
from headrace.layers.cache import Recurrent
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

    @property
    def cache_version(self) -> object:
        return "gpu", self._placed.dtype, self._placed.model.rope_bytes(self.capabilities.max_model_len)

    def read_block(self, kind: int, block_id: int) -> bytes:
        parts = [block.contiguous().view(torch.uint8).flatten() for block in self._block(kind, block_id)]
        return torch.cat(parts).cpu().numpy().tobytes() if parts else b""

    def write_block(self, kind: int, block_id: int, data: bytes) -> None:
        blocks = self._block(kind, block_id)
        sent = self._placed.placer.tensor(np.frombuffer(data, np.uint8))
        for block, part in zip(blocks, sent.split_with_sizes([block.nbytes for block in blocks]), strict=True):
            block.copy_(part.view(block.dtype).view(block.shape))

    def run(self, batch: Sequence[Chunk]) -> Iterator[Tensor]:
        if self.graphs and self.graphs.takes(by_token := self._by_token(batch)):
            yield self.graphs.replay(by_token)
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
        can = self.capabilities
        sizes = max(can.max_sequences, 1 + can.max_draft_tokens), can.max_model_len
        # Not a bound method: a reference cycle would hold GPU memory until the next garbage collection.
        graphs = Graphs(partial(_decode, self._placed.model, self._ops_for), *sizes, self._placed.device)
        try:
            is_captured = graphs.capture()
        except Exception as error:
            log.warning("CUDA graphs could not be captured, so decoding is slower: %s", " ".join(str(error).split()))
            is_captured = False
        if self._on_all_ranks(is_captured) and self._on_all_ranks(self._agrees(graphs)):
            self.graphs = graphs

    def _block(self, kind: int, block_id: int) -> list[Tensor]:
        """Views of each layer's part of it."""
        slots, views = slice(block_id * BLOCK_SIZE, (block_id + 1) * BLOCK_SIZE), []
        for name, cache in self._placed.model.caches.items():
            if kind == (RECURRENT if isinstance(cache, Recurrent) else WINDOW if cache.window else FULL):
                views += [store[block_id] if kind == RECURRENT else store[:, slots] for store in self.caches[name]]
        return [view for view in views if view.numel()]

    def _by_token(self, batch: Sequence[Chunk]) -> Sequence[Chunk]:
        """Makes each draft token a chunk of its own, which a graph can take. A recurrent state would not follow."""
        if self.capabilities.states.num_blocks or any(chunk.num_logits != len(chunk.token_ids) for chunk in batch):
            return batch
        return [
            chunk.part(n, n + 1, 1) if chunk.num_logits > 1 else chunk
            for chunk in batch
            for n in range(chunk.num_logits)
        ]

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
