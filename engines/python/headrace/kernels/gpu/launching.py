"""The one place where kernels are launched."""

from functools import cache
from typing import Any

import torch
from torch import Tensor


@cache
def takes_large_tiles(device: torch.device) -> bool:
    """Before Ampere Triton uses no tensor cores, and a large tile would spill out of the registers."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, /, *rest: Any, **constants: Any) -> None:
    with torch.cuda.device(first.get_device()):  # Triton would use the thread's current device. A CPU is -1.
        kernel[grid](first, *rest, **constants)
