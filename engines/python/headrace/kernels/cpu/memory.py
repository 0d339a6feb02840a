"""Raw memory: kernels pass addresses, as 64-bit integers."""

import math
import mmap
from contextlib import suppress
from typing import Any

import numpy as np
from numba import types
from numpy.typing import DTypeLike, NDArray

from headrace.kernels.cpu.emit import F32, I32, I64
from headrace.kernels.cpu.vectors import instruction

_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0)

as_floats = instruction(types.CPointer(types.float32), types.int64)(lambda b, at: b.inttoptr(at, F32.as_pointer()))
as_ints = instruction(types.CPointer(types.int32), types.int64)(lambda b, at: b.inttoptr(at, I32.as_pointer()))
as_longs = instruction(types.CPointer(types.int64), types.int64)(lambda b, at: b.inttoptr(at, I64.as_pointer()))


def allocate(shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """Page-aligned zeros that take no memory until they are written."""
    count = math.prod(shape)
    size = max(1, count * np.dtype(dtype).itemsize)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    with suppress(OSError):  # An OS kernel built without huge pages refuses the advice.
        pages.madvise(getattr(mmap, "MADV_NOHUGEPAGE", mmap.MADV_NORMAL))  # Else one write takes 2 MB.
    return np.frombuffer(pages, dtype, count).reshape(shape)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
