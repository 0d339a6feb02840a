"""The one place where kernels are started."""

from typing import Any

import torch
from torch import Tensor


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, /, *rest: Any, **constants: Any) -> None:
    with torch.cuda.device(first.get_device()):  # Triton would use the thread's current device. A CPU is -1.
        kernel[grid](first, *rest, **constants)
