"""Holds an embedding that is only looked up. A token's row is contiguous, so a lookup touches few pages."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.kernels.bfloat16 import to_float32
from headrace.kernels.cpu.formats import GROUP
from headrace.kernels.cpu.formats.quantizing import to_int8
from headrace.kernels.quantized import INT8

_ROWS_AT_ONCE = 512


@dataclass(frozen=True, slots=True, eq=False)
class PackedTable:
    values: NDArray[Any]  # As stored, or int8.
    scales: NDArray[np.float16] | None

    def rows(self, indices: NDArray[np.int32]) -> NDArray[np.float32]:
        if self.scales is None:
            return to_float32(self.values[indices])
        levels = (self.values[indices] - np.uint8(INT8.zero)).view(np.int8)
        return levels * to_float32(self.scales[indices]).repeat(GROUP, 1)


def pack_table(map_table: Callable[[], NDArray[Any]], quantizes: bool) -> PackedTable:
    """The table is mapped anew for every few rows, so that it is never in memory twice."""
    (num_rows, width), dtype = map_table().shape, map_table().dtype
    quantizes = quantizes and width % GROUP == 0
    values = np.empty((num_rows, width), np.uint8 if quantizes else dtype)
    scales = np.empty((num_rows, width // GROUP), np.float16) if quantizes else None
    for rows in (slice(first, first + _ROWS_AT_ONCE) for first in range(0, num_rows, _ROWS_AT_ONCE)):
        if scales is None:
            values[rows] = map_table()[rows]
        else:
            own = to_int8(np.require(to_float32(map_table()[rows]), requirements=["A", "W"]))
            values[rows], scales[rows] = own.values, own.scales
    return PackedTable(values, scales)
