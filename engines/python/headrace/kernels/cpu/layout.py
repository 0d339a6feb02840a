"""Tells the attention kernels which sequence and position each row of a step belongs to."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace.contracts.runner import Chunk
from headrace.kernels.cpu.kv_cache import BLOCK_SIZE
from headrace.kernels.cpu.memory import allocate, round_up

LAYOUT_FIELDS = ("positions", "last_seen", "table_starts", "tables", "tile_starts")
QUERY_TILE_ROWS = 32


class Layout:
    """Arrays at fixed addresses, filled anew for each step."""

    def __init__(self, max_rows: int, max_sequences: int, max_model_len: int) -> None:
        self.max_blocks = round_up(max_model_len, BLOCK_SIZE) // BLOCK_SIZE
        self.positions = np.zeros(max_rows, np.int32)
        self.last_seen = np.zeros(max_rows, np.int32)  # The last position that each row attends to.
        self.rope_positions = np.zeros((max_rows, 3), np.int32)
        self.table_starts = np.zeros(max_rows, np.int32)  # Where each row's sequence has its block ids in `tables`.
        self.tables = allocate((min(max_rows, max_sequences) * self.max_blocks,), np.int32)
        self.tile_starts = np.zeros(max_rows + 1, np.int32)  # A query tile is consecutive rows of one sequence.
        self.num_rows = self.num_query_tiles = 0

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

    def arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in LAYOUT_FIELDS}
