"""Sends many small arrays to a device in one copy."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

K = TypeVar("K")

ALIGNMENT = 16  # Triton would recompile a kernel for a less aligned pointer.


def upload(arrays: Mapping[K, NDArray[Any]], device: torch.device, buffer: Tensor | None = None) -> dict[K, Tensor]:
    """Does not wait for the device. In a `buffer` of bytes, an array's address follows from the sizes before it."""
    if not arrays:
        return {}
    *starts, size = accumulate((-(-array.nbytes // ALIGNMENT) * ALIGNMENT for array in arrays.values()), initial=0)
    # PyTorch reuses pinned memory only after the copy from it has finished.
    staged = torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
    for start, array in zip(starts, arrays.values(), strict=True):
        staged.numpy()[start : start + array.nbytes] = array.reshape(-1).view(np.uint8)
    sent = staged.to(device, non_blocking=True) if buffer is None else buffer[:size].copy_(staged, non_blocking=True)
    return {
        key: sent[start : start + array.nbytes].view(getattr(torch, array.dtype.name)).view(array.shape)
        for start, (key, array) in zip(starts, arrays.items(), strict=True)
    }
