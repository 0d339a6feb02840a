"""Tells the recurrent kernels which states a step reads and writes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace.contracts.runner import Chunk

STATE_FIELDS = ("first_rows", "sources", "targets")


class StateTable:
    """Which state each chunk starts from, and which each row updates. It is filled anew for each step."""

    def __init__(self, max_rows: int, num_states: int) -> None:
        self.num_states = num_states  # Also the id of one more, which stays zero.
        self.first_rows, self.sources, self.targets = np.zeros((3, max_rows + 1), np.int32)

    def fill(self, batch: Sequence[Chunk]) -> None:
        row = 0
        for number, chunk in enumerate(batch):
            self.sources[number], position = chunk.state_id if chunk.start else self.num_states, chunk.start
            for end, state_id in chunk.saved_states:
                self.targets[row + position - chunk.start : row + end - chunk.start], position = state_id, end
            self.first_rows[number + 1] = row = row + len(chunk.token_ids)

    def arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in STATE_FIELDS}
