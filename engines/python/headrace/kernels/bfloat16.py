"""NumPy has no bfloat16, so a bfloat16 array holds the bits as uint16."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

BFLOAT16 = np.dtype(np.uint16)


def to_bfloat16(array: NDArray[np.float32]) -> NDArray[np.uint16]:
    """Rounds to the nearest, and ties to even."""
    bits = array.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(BFLOAT16)


def to_float32(array: NDArray[Any]) -> NDArray[np.float32]:
    if array.dtype == BFLOAT16:
        return np.left_shift(array, 16, dtype=np.uint32).view(np.float32)
    return array.astype(np.float32, copy=False)
