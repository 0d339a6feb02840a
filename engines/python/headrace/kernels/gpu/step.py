"""A batch as the kernels see it: its tokens end to end as rows, and where each chunk's keys lie.

A layer's keys, and its values, are [kv head, slot, dimension]. A block is BLOCK_SIZE consecutive slots.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from headrace.contracts.runner import Chunk
from headrace.kernels.gpu.transfer import ALIGNMENT, upload

BLOCK_SIZE = 16
NO_SLOT = -1

_PADDING = Chunk([0], 0, [0], 1)  # It reads a slot of block 0, and writes none.


class Step:
    def __init__(
        self, batch: Sequence[Chunk], device: torch.device, buffer: Tensor | None = None, num_padding: int = 0
    ) -> None:
        """In one `buffer`, steps with as many rows and chunks have every tensor at the same address."""
        self.batch = [*batch, *[_PADDING] * num_padding]
        self.lengths = [len(chunk.token_ids) for chunk in self.batch]
        self._views: dict[int | None, list[tuple[Tensor, Tensor | None]]] = {}
        columns: list[list[int]] = [[] for _ in range(7)]
        token_ids, positions, slots, first_rows, table_starts, wanted_rows, tables = columns
        for chunk in self.batch:
            first_rows.append(len(token_ids))
            table_starts.append(len(tables))
            blocks, places = chunk.block_ids, range(chunk.start, chunk.end)
            token_ids += chunk.token_ids
            positions += places
            own = (blocks[each // BLOCK_SIZE] * BLOCK_SIZE + each % BLOCK_SIZE for each in places)
            slots += [NO_SLOT] if chunk is _PADDING else own
            wanted_rows += range(len(token_ids) - chunk.num_logits, len(token_ids))
            tables += blocks
        first_rows.append(len(token_ids))
        self._table_starts = table_starts
        sent = upload({number: np.array(each, np.int64) for number, each in enumerate(columns)}, device, buffer)
        self.token_ids, self.positions, self.slots, self.first_rows, self.table_starts, *rest = sent.values()
        self.wanted_rows, self.tables = rest

    def views(self, window: int | None) -> list[tuple[Tensor, Tensor | None]]:
        """For plain PyTorch: the slots that each chunk reads, with their mask if it has several tokens."""
        if window not in self._views:
            pairs = zip(self.batch, self._table_starts, strict=True)
            self._views[window] = [self._view(chunk, start, window) for chunk, start in pairs]
        return self._views[window]

    def _view(self, chunk: Chunk, table_start: int, window: int | None) -> tuple[Tensor, Tensor | None]:
        first = max(0, chunk.start + 1 - window) if window else 0
        seen = torch.arange(first, chunk.end, device=self.tables.device)
        slots = self.tables[table_start + seen // BLOCK_SIZE] * BLOCK_SIZE + seen % BLOCK_SIZE
        if len(chunk.token_ids) == 1:
            return slots, None
        distance = seen[chunk.start - first :, None] - seen
        return slots, (distance >= 0) & (distance < (window or chunk.end))


def decoding_buffer(num_chunks: int, max_model_len: int, device: torch.device) -> Tensor:
    """Holds any step of that many chunks of one token."""
    num_values = num_chunks * (6 + -(-max_model_len // BLOCK_SIZE)) + 1
    return torch.zeros(8 * num_values + 7 * ALIGNMENT, dtype=torch.uint8, device=device)
