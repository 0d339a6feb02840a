"""The int8 KV cache as storage. A head's row is its values, then their float32 scale, padded to keep rows aligned.

Keys and values are first rotated by a Hadamard matrix, which spreads their outliers.
"""

import math
from functools import cache

import torch
from torch import Tensor

TAIL_BYTES = 16


def rotate(heads: Tensor) -> Tensor:
    """Keeps dot products, and undoes itself."""
    size = math.gcd(heads.shape[-1], 128)
    return (torch.unflatten(heads, -1, (-1, size)).float() @ _hadamard(size, heads.device)).flatten(-2).to(heads.dtype)


def quantize(rows: Tensor) -> Tensor:
    rows = rows.float()
    scales = (rows.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
    tail = scales.repeat(*[1] * (rows.ndim - 1), TAIL_BYTES // 4).view(torch.int8)
    return torch.cat([(rows / scales).round().to(torch.int8), tail], -1)


def dequantize(stored: Tensor, dtype: torch.dtype) -> Tensor:
    """Floats are only converted."""
    if stored.dtype != torch.int8:
        return stored.to(dtype)
    return (stored[..., :-TAIL_BYTES] * stored[..., -4:].contiguous().view(torch.float32)).to(dtype)


@cache
def _hadamard(size: int, device: torch.device) -> Tensor:
    signs = [[(-1) ** (row & column).bit_count() for column in range(size)] for row in range(size)]
    return torch.tensor(signs, device=device) / math.sqrt(size)
