"""Runs a flat batch on a library that takes texts as the padded rows of a matrix."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from headrace.contracts.runner import Capabilities, Chunk

Forward = Callable[[dict[str, NDArray[np.int64]]], NDArray[np.float32]]
"""From `input_ids`, `attention_mask` and perhaps `token_type_ids` to [text, token, size], or if pooled [text, size]."""


@dataclass
class PaddedEncoder:
    forward: Forward
    capabilities: Capabilities
    vocab_size: int
    pad_id: int | None  # None: each text is a pass of its own.

    def run(self, batch: Sequence[Chunk]) -> Iterable[NDArray[np.float32]]:
        results: dict[int, NDArray[np.float32]] = {}
        left = sorted(range(len(batch)), key=lambda number: -batch[number].end)
        while left:
            shortest = batch[left[0]].end / 2  # So padding at most doubles the work.
            numbers = left[:1] if self.pad_id is None else [number for number in left if batch[number].end >= shortest]
            for number, rows in zip(numbers, self.forward(self._inputs([batch[n] for n in numbers])), strict=True):
                end = batch[number].end
                results[number] = rows[None] if rows.ndim == 1 else rows[end - batch[number].num_logits : end]
            left = left[len(numbers) :]
        return [results[number] for number in range(len(batch))]

    def _inputs(self, chunks: list[Chunk]) -> dict[str, NDArray[np.int64]]:
        ids, mask, types = np.zeros((3, len(chunks), chunks[0].end), np.int64)
        ids[:] = self.pad_id or 0
        for row, chunk in enumerate(chunks):
            ids[row, : chunk.end], mask[row, : chunk.end] = chunk.token_ids, 1
            types[row, : len(chunk.type_ids)] = chunk.type_ids
        return {"input_ids": ids, "attention_mask": mask, **({"token_type_ids": types} if types.any() else {})}
