"""Tells the attention kernels which sequence and position each row of a step belongs to."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from headrace.contracts.runner import Chunk
from headrace.kernels.cpu.kv_cache import BLOCK_SIZE
from headrace.kernels.cpu.memory import allocate, round_up

LAYOUT_FIELDS = ("positions", "last_seen", "table_starts", "tables", "tile_starts", "items", "item_count", "splits")
QUERY_TILE_ROWS = 32
SEGMENT_BLOCKS = 16
"""Attention sums each segment of a sequence's blocks by itself, so that threads can share them with the same bits."""
SPLIT_ROWS = 8  # Only a decoding chunk, with its drafts, is split.
NO_SLOT = -1


class Layout:
    """Arrays at fixed addresses, filled anew for each step."""

    def __init__(self, max_rows: int, max_sequences: int, max_model_len: int, num_threads: int, splits: bool) -> None:
        """With `splits`, a step that has too few query tiles for the threads has their keys split."""
        self.num_threads, max_split_tiles = num_threads, 2 * num_threads if splits and num_threads > 1 else 0
        self.max_blocks = round_up(max_model_len, BLOCK_SIZE) // BLOCK_SIZE
        self.positions = np.zeros(max_rows, np.int32)
        self.last_seen = np.zeros(max_rows, np.int32)  # The last position that each row attends to.
        self.rope_positions = np.zeros((max_rows, 3), np.int32)
        self.table_starts = np.zeros(max_rows, np.int32)  # Where each row's sequence has its block ids in `tables`.
        self.tables = allocate((min(max_rows, max_sequences) * self.max_blocks,), np.int32)
        self.tile_starts = np.zeros(max_rows + 1, np.int32)  # A query tile is consecutive rows of one sequence.
        self.max_slots, self._max_split_tiles = max_split_tiles * -(-self.max_blocks // SEGMENT_BLOCKS), max_split_tiles
        # An item is a query tile, the first and the end of the blocks that it takes, and the slot for a partial result.
        self.items = np.zeros((max_rows + self.max_slots, 4), np.int32)
        self.item_count = np.zeros(1, np.int32)
        self.splits = np.zeros((max_split_tiles + 1, 3), np.int32)  # A split tile, and its first and end slot.
        self.num_rows = self.num_query_tiles = self.num_items = self.num_splits = 0

    def fill(self, batch: Sequence[Chunk], is_windowed: bool) -> None:
        positions: list[int] = []
        table_starts: list[int] = []
        tables: list[int] = []
        tile_starts: list[int] = []
        unusual: list[tuple[int, Chunk]] = []
        for chunk in batch:
            if chunk.rope_positions or chunk.last_seen or chunk.window_last_seen:
                unusual.append((len(positions), chunk))
            tile_starts += range(len(positions), len(positions) + len(chunk.token_ids), QUERY_TILE_ROWS)
            positions += range(chunk.start, chunk.end)
            table_starts += [len(tables)] * len(chunk.token_ids)
            tables += (is_windowed and chunk.window_block_ids) or chunk.block_ids
        self.num_rows, self.num_query_tiles = len(positions), len(tile_starts)
        self.positions[: self.num_rows] = positions
        self.last_seen[: self.num_rows] = self.positions[: self.num_rows]
        self.rope_positions[: self.num_rows] = self.positions[: self.num_rows, None]
        for row, chunk in unusual:
            last_seen = chunk.window_last_seen if is_windowed else chunk.last_seen
            self.last_seen[row : row + len(last_seen)] = last_seen
            if chunk.rope_positions:
                self.rope_positions[row : row + len(chunk.token_ids)] = chunk.rope_positions
        self.table_starts[: self.num_rows] = table_starts
        self.tables[: len(tables)] = tables
        self.tile_starts[: self.num_query_tiles + 1] = [*tile_starts, self.num_rows]
        self._fill_items([*tile_starts, self.num_rows])

    def arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in LAYOUT_FIELDS}

    def _fill_items(self, starts: list[int]) -> None:
        items: list[tuple[int, int, int, int]] = []
        self.num_splits, num_slots, may_split = 0, 0, self.num_query_tiles <= self._max_split_tiles
        for tile, (first_row, end_row) in enumerate(pairwise(starts)):
            is_split = may_split and end_row - first_row <= SPLIT_ROWS
            firsts = range(0, self.last_seen[end_row - 1] // BLOCK_SIZE + 1 if is_split else 0, SEGMENT_BLOCKS)
            if len(firsts) < 2:
                items.append((tile, 0, self.max_blocks, NO_SLOT))
                continue
            items += [(tile, first, first + SEGMENT_BLOCKS, num_slots + n) for n, first in enumerate(firsts)]
            self.splits[self.num_splits] = tile, num_slots, num_slots + len(firsts)
            self.num_splits, num_slots = self.num_splits + 1, num_slots + len(firsts)
        self.num_items = self.item_count[0] = len(items)
        self.items[: self.num_items] = items
