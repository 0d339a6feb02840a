"""Runs an ONNX decoder: each prefill alone, and all decoding sequences as one batch."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np

from headrace.backends.onnx.decoder import Array, Decoder, Past, padded
from headrace.contracts.runner import Capabilities, Chunk, Logits
from headrace.contracts.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class OnnxRunner:
    """The batch's KV cache goes from each step straight into the next. It is repacked only when its members change."""

    def __init__(self, decoder: Decoder, tokenizer: Tokenizer, capabilities: Capabilities) -> None:
        self.tokenizer = tokenizer
        self.capabilities = capabilities
        self._decoder = decoder
        self._unbatched: dict[int, Past] = {}  # The KV caches of sequences outside the batch, by slot.
        self._members: list[int] = []  # The slot of each row of the batch.
        self._past: Past = []
        self.vocab_size: int = self._run_alone(Chunk([0], 0, [0], 1)).shape[1]
        self.batches = decoder.takes_rows and self._survives_padding()
        if not self.batches:
            log.info("This graph takes no padded rows, so its requests take turns within each step")

    def run(self, batch: Sequence[Chunk]) -> Iterator[Logits]:
        together = [chunk for chunk in batch if self.batches and chunk.start and len(chunk.token_ids) == 1]
        slots = {chunk.block_ids[0] for chunk in together}
        logits = {chunk.block_ids[0]: self._run_alone(chunk) for chunk in batch if chunk.block_ids[0] not in slots}
        logits |= self._run_together(together)
        self._unbatched = {slot: self._unbatched[slot] for slot in logits.keys() - slots}
        for chunk in batch:
            if chunk.num_logits:
                yield np.asarray(logits[chunk.block_ids[0]], np.float32)

    def _run_alone(self, chunk: Chunk) -> Array:
        past, parts = self._past_of(chunk), []
        size = 1 if self._decoder.takes_one_token else len(chunk.token_ids)
        for first in range(0, len(chunk.token_ids), size):
            token_ids = np.array([chunk.token_ids[first : first + size]])
            logits, past = self._decoder.forward(token_ids, np.array([chunk.start + first]), past)
            num_unwanted = len(chunk.token_ids) - chunk.num_logits - first
            parts.append(logits[0, max(0, num_unwanted) :])
        self._unbatched[chunk.block_ids[0]] = past
        return np.concatenate(parts)

    def _run_together(self, chunks: Sequence[Chunk]) -> dict[int, Array]:
        members, starts = [chunk.block_ids[0] for chunk in chunks], np.array([chunk.start for chunk in chunks])
        if members != self._members:
            layers = zip(*map(self._past_of, chunks), strict=True)
            self._past = [np.concatenate([padded(row, starts.max()) for row in layer]) for layer in layers]
            self._members = members
        if not chunks:
            return {}
        logits, self._past = self._decoder.forward(np.array([chunk.token_ids for chunk in chunks]), starts, self._past)
        return dict(zip(members, logits, strict=True))

    def _past_of(self, chunk: Chunk) -> Past:
        if not chunk.start:
            return self._decoder.empty_past()
        if (slot := chunk.block_ids[0]) in self._unbatched:
            return self._unbatched[slot]
        row = self._members.index(slot)
        return [array[row : row + 1, :, -chunk.start :] for array in self._past]

    def _survives_padding(self) -> bool:
        """Tests left padding. Fused attention operators read the mask as a token count, and assume right padding."""
        self._run_alone(Chunk([1, 2, 3, 4, 5, 6], 0, [0], 1))
        expected = self._run_alone(Chunk([7, 8], 0, [1], 1))
        self._run_alone(Chunk([7], 0, [1], 1))
        actual = self._run_together([Chunk([9], 6, [0], 1), Chunk([8], 1, [1], 1)])[1]
        self._run_together([])
        return bool((actual - expected).std(dtype=np.float32) < 0.1 * expected.std(dtype=np.float32))
