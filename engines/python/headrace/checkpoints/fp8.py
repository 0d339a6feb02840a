"""Dequantises FP8 weights, which have one scale for the whole tensor or one for each block."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.safetensors import Checkpoint
from headrace.kernels.bfloat16 import to_float32


def _e4m3_values() -> NDArray[np.float32]:
    exponents, mantissas = np.divmod(np.arange(128), 8)
    sizes = np.where(exponents, 8 + mantissas, 2 * mantissas) * 2.0 ** (exponents - 10)
    sizes[-1] = np.nan
    return np.concatenate([sizes, -sizes]).astype(np.float32)


_VALUES = _e4m3_values()
_SCALES = ("_scale_inv", "_scale")  # Two names for what multiplies the values.


def is_fp8(checkpoint: Checkpoint, name: str) -> bool:
    return any(name + ending in checkpoint for ending in _SCALES)


def read_fp8(
    checkpoint: Checkpoint, name: str, shape: tuple[int, ...], quantization: Mapping[str, Any], expert: int = 0
) -> NDArray[np.float32]:
    """If the tensor is a stack of experts, only that one."""
    *stack, num_rows, num_columns = shape
    scale_name, own = next(name + end for end in _SCALES if name + end in checkpoint), expert if stack else ...
    values = _VALUES[checkpoint.read_bytes(name, "F8_E4M3", *shape)[own]]
    if math.prod(stored := checkpoint.shape(scale_name) or ()) == math.prod(stack):
        return to_float32(values * to_float32(checkpoint.read(scale_name, *stored).reshape(-1))[expert])
    height, width = quantization.get("weight_block_size") or (128, 128)
    scales = to_float32(checkpoint.read(scale_name, *stack, -(-num_rows // height), -(-num_columns // width))[own])
    return to_float32(values * scales.repeat(height, 0).repeat(width, 1)[:num_rows, :num_columns])
