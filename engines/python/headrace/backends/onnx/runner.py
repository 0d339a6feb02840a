"""Runs each prompt through an ONNX decoder alone, and the sequences that are decoding as one batch."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np

from headrace.backends.onnx.decoder import Array, Decoder, Past, padded
from headrace.contracts.runner import Capabilities, Chunk, Logits
from headrace.contracts.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class OnnxRunner:
    """The batch's past goes from each step straight into the next. It is packed anew only when its members change."""

    def __init__(self, decoder: Decoder, tokenizer: Tokenizer, capabilities: Capabilities) -> None:
        self.tokenizer = tokenizer
        self.capabilities = capabilities
        self._decoder = decoder
        self._loners: dict[int, Past] = {}  # By slot.
        self._members: list[int] = []  # The slot of each row of the batch.
        self._past: Past = []
        self.vocab_size: int = self._run_alone(Chunk([0], 0, [0], 1)).shape[1]
        self.batches = decoder.takes_rows and self._survives_padding()
        if not self.batches:
            log.info("This graph takes no padded rows, so its requests take turns within each step")

    def run(self, batch: Sequence[Chunk]) -> Iterator[Logits]:
        together = [each for each in batch if self.batches and each.start and len(each.token_ids) == 1]
        slots = {each.block_ids[0] for each in together}
        logits = {each.block_ids[0]: self._run_alone(each) for each in batch if each.block_ids[0] not in slots}
        logits |= self._run_together(together)
        self._loners = {slot: self._loners[slot] for slot in logits.keys() - slots}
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
        self._loners[chunk.block_ids[0]] = past
        return np.concatenate(parts)

    def _run_together(self, chunks: Sequence[Chunk]) -> dict[int, Array]:
        members, starts = [each.block_ids[0] for each in chunks], np.array([each.start for each in chunks])
        if members != self._members:
            layers = zip(*map(self._past_of, chunks), strict=True)
            self._past = [np.concatenate([padded(row, starts.max()) for row in layer]) for layer in layers]
            self._members = members
        if not chunks:
            return {}
        logits, self._past = self._decoder.forward(np.array([each.token_ids for each in chunks]), starts, self._past)
        return dict(zip(members, logits, strict=True))

    def _past_of(self, chunk: Chunk) -> Past:
        if not chunk.start:
            return self._decoder.empty_past()
        if (slot := chunk.block_ids[0]) in self._loners:
            return self._loners[slot]
        row = self._members.index(slot)
        return [each[row : row + 1, :, -chunk.start :] for each in self._past]

    def _survives_padding(self) -> bool:
        """Fused attention operators take a mask for a count of tokens, padded on the right."""
        self._run_alone(Chunk([1, 2, 3, 4, 5, 6], 0, [0], 1))
        expected = self._run_alone(Chunk([7, 8], 0, [1], 1))
        self._run_alone(Chunk([7], 0, [1], 1))
        actual = self._run_together([Chunk([9], 6, [0], 1), Chunk([8], 1, [1], 1)])[1]
        self._run_together([])
        return bool((actual - expected).std(dtype=np.float32) < 0.1 * expected.std(dtype=np.float32))
