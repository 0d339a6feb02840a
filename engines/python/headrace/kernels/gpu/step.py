"""A batch as the kernels see it: its tokens as flat rows, with their block tables and KV cache slots.

A layer's keys, and its values, are [kv head, slot, dimension]. A block is BLOCK_SIZE consecutive slots.
"""

import copy
from collections.abc import Sequence
from functools import cached_property
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from headrace.contracts.runner import Chunk
from headrace.kernels.gpu.transfer import ALIGNMENT, upload

BLOCK_SIZE = 16
NOWHERE = -1  # Stands for no slot, or no state.

_PADDING = Chunk([0], 0, [0], 1)  # It reads a slot of block 0, and writes none.
_COLUMNS = (
    *("token_ids", "positions", "first_rows", "wanted_rows", "state_ids", "saved_state_ids"),
    *("slots", "table_starts", "last_seen", "window_slots", "window_table_starts", "window_last_seen"),
    "rope_positions",
    "tables",  # Last, since only its length differs between the steps of one CUDA graph.
)


class GpuStep:
    """`slots`, `table_starts` and `last_seen` are those of the full cache group. `windowed` has the window group's."""

    def __init__(
        self, batch: Sequence[Chunk], device: torch.device, buffer: Tensor | None = None, num_padding: int = 0
    ) -> None:
        """Steps that share a `buffer`, and their numbers of rows and chunks, have every tensor at the same address."""
        self.batch = [*batch, *[_PADDING] * num_padding]
        self.lengths = [len(chunk.token_ids) for chunk in self.batch]
        self._views: dict[int | None, list[tuple[Tensor, Tensor | None]]] = {}
        columns: dict[str, list[int]] = {name: [] for name in _COLUMNS}
        for chunk in self.batch:
            _add_chunk(chunk, columns)
        columns["first_rows"].append(len(columns["token_ids"]))
        self._columns, self._table_starts = columns, columns["table_starts"]
        self._sent = sent = upload(
            {name: np.array(values, np.int64) for name, values in columns.items()}, device, buffer
        )
        self.token_ids, self.positions, self.first_rows = sent["token_ids"], sent["positions"], sent["first_rows"]
        self.slots, self.table_starts, self.tables = sent["slots"], sent["table_starts"], sent["tables"]
        self.state_ids = sent["state_ids"]  # The recurrent state that each chunk starts from.
        self.saved_state_ids = sent["saved_state_ids"]  # Where the state after each row goes.
        self.wanted_rows = sent["wanted_rows"]
        self.last_seen, self.rope_positions = sent["last_seen"], sent["rope_positions"].view(-1, 3)

    @cached_property
    def windowed(self) -> "GpuStep":
        step = copy.copy(self)
        step.slots, step.table_starts = self._sent["window_slots"], self._sent["window_table_starts"]
        step._table_starts, step._views = self._columns["window_table_starts"], {}
        step.last_seen = self._sent["window_last_seen"]
        return step

    @cached_property
    def by_row(self) -> "GpuStep":
        """Each row's slot is its number."""
        step = copy.copy(self)
        step.slots = torch.arange(len(self.slots), device=self.slots.device)
        return step

    def views(self, window: int | None) -> list[tuple[Tensor, Tensor | None]]:
        """For plain PyTorch: the slots that each chunk reads, with their mask if it has several tokens."""
        if window not in self._views:
            chunks = zip(self.batch, self._table_starts, self.last_seen.split_with_sizes(self.lengths), strict=True)
            self._views[window] = [self._view(*own, window) for own in chunks]
        return self._views[window]

    def _view(
        self, chunk: Chunk, table_start: int, last_seen: Tensor, window: int | None
    ) -> tuple[Tensor, Tensor | None]:
        first = max(0, chunk.start + 1 - window) if window else 0
        seen = torch.arange(first, chunk.end, device=self.tables.device)
        slots = self.tables[table_start + seen // BLOCK_SIZE] * BLOCK_SIZE + seen % BLOCK_SIZE
        if len(chunk.token_ids) == 1:
            return slots, None
        distance = seen[chunk.start - first :, None] - seen
        return slots, (seen <= last_seen[:, None]) & (distance < (window or chunk.end))


def decoding_buffer(num_chunks: int, max_model_len: int, device: torch.device) -> Tensor:
    """A buffer large enough for any decode step of `num_chunks` sequences."""
    num_values = num_chunks * (len(_COLUMNS) + 2 + 2 * -(-max_model_len // BLOCK_SIZE)) + 1
    return torch.zeros(8 * num_values + len(_COLUMNS) * ALIGNMENT, dtype=torch.uint8, device=device)


def _add_chunk(chunk: Chunk, columns: dict[str, list[int]]) -> None:
    first_row, positions = len(columns["token_ids"]), range(chunk.start, chunk.end)
    columns["first_rows"].append(first_row)
    columns["token_ids"] += chunk.token_ids
    columns["positions"] += positions
    columns["wanted_rows"] += range(first_row + len(positions) - chunk.num_logits, first_row + len(positions))
    columns["last_seen"] += chunk.last_seen or positions
    columns["window_last_seen"] += chunk.window_last_seen or positions
    columns["rope_positions"] += chain(*chunk.rope_positions or zip(positions, positions, positions, strict=True))
    for group, blocks in (("", chunk.block_ids), ("window_", chunk.window_block_ids)):
        if blocks:  # A chunk with no window blocks uses the full group's table and slots.
            table_start = len(columns["tables"])
            slots = [blocks[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE for position in positions]
            columns["tables"] += blocks
        columns[f"{group}table_starts"].append(table_start)
        columns[f"{group}slots"] += [NOWHERE] if chunk is _PADDING else slots
    columns["state_ids"].append(chunk.state_id if chunk.start else NOWHERE)
    columns["saved_state_ids"] += [NOWHERE] * len(positions)
    for end, state_id in chunk.saved_states:
        columns["saved_state_ids"][first_row + end - 1 - chunk.start] = state_id
