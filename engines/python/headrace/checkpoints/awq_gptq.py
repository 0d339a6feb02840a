"""Reads the linear layers of AWQ and GPTQ checkpoints. Both keep eight 4-bit numbers in an int32, lowest first."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from headrace.checkpoints.quantization import int4_layout
from headrace.checkpoints.safetensors import Checkpoint
from headrace.kernels.bfloat16 import to_float32
from headrace.kernels.quantized import INT4, Quantized, nibbles

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # Where each of eight consecutive outputs lies in its word.


def read_int4(checkpoint: Checkpoint, name: str, outputs: int, inputs: int, config: Mapping[str, Any]) -> Quantized:
    """`config` is the model's `quantization_config`."""
    group_size = size if (size := config.get("group_size") or -1) > 0 else inputs
    num_groups, groups = -(-inputs // group_size), np.arange(inputs) // group_size
    scales = to_float32(checkpoint.read(f"{name}.scales", num_groups, outputs)).astype(np.float16)
    zeros = nibbles(checkpoint.read_integers(f"{name}.qzeros", num_groups, -(-outputs // 8)))
    if int4_layout(config) == "gemm":
        values = nibbles(checkpoint.read_integers(f"{name}.qweight", inputs, -(-outputs // 8)))
        rows = np.arange(zeros.shape[1]).reshape(-1, 8)[:, _AWQ_PLACES].reshape(-1)[:outputs]
        return Quantized(INT4, values.T[rows], groups, scales.T, zeros.T[rows])
    values = nibbles(checkpoint.read_integers(f"{name}.qweight", -(-inputs // 8), outputs).T)
    if f"{name}.g_idx" in checkpoint:
        usual, groups = groups, checkpoint.read_integers(f"{name}.g_idx", inputs).copy()
        if not 0 <= groups.min() <= groups.max() < num_groups:
            raise ValueError(f"{name}.g_idx names a group that has no scale")
        if ".experts." in name and not np.array_equal(groups, usual):  # Stacked experts share one column order.
            raise ValueError(f"GPTQ has reordered {name}, which only option.engine=transformers takes")
    if int4_layout(config) == "gptq":
        zeros = (zeros + np.uint8(1)) & np.uint8(15)
    return Quantized(INT4, values[:, :inputs], groups, scales.T, zeros.T[:outputs])
