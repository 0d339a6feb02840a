"""Dequantises FP8 weights, which have one scale for the whole tensor or one for each block."""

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


def read_fp8(
    checkpoint: Checkpoint, name: str, num_outputs: int, num_inputs: int, quantization: Mapping[str, Any]
) -> NDArray[np.float32]:
    values, scale_name = _VALUES[checkpoint.read_bytes(name, "F8_E4M3", num_outputs, num_inputs)], f"{name}_scale_inv"
    if (shape := checkpoint.shape(scale_name)) in ((), (1,), (1, 1)):
        return to_float32(values * to_float32(checkpoint.read(scale_name, *shape).reshape(1)))
    height, width = quantization.get("weight_block_size") or (128, 128)
    scales = to_float32(checkpoint.read(scale_name, -(-num_outputs // height), -(-num_inputs // width)))
    return to_float32(values * scales.repeat(height, 0).repeat(width, 1)[:num_outputs, :num_inputs])
