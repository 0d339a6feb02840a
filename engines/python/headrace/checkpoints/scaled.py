"""Reads a linear layer that is stored beside its scales: FP8 checkpoints, compressed-tensors and ModelOpt.

The tensors' names, types and shapes tell the format. Scales of activations and of the KV cache are not needed.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoints.quantization import weight_schemes
from headrace.checkpoints.safetensors import Checkpoint
from headrace.contracts.errors import ConfigError
from headrace.kernels.bfloat16 import to_float32
from headrace.kernels.quantized import E4M3, FP8, INT4, INT8, MXFP4, NVFP4, RUN, Quantized, fp4_scales, nibbles

_SCALES = ("_scale_inv", "_scale")  # Two names for what multiplies the values.
_FP8_BLOCK = (128, 128)


def is_scaled(checkpoint: Checkpoint, name: str) -> bool:
    """`name` is the weight's, whether or not that tensor exists."""
    return any(name + ending in checkpoint for ending in _SCALES)


def read_scaled(
    checkpoint: Checkpoint, name: str, shape: tuple[int, ...], quantization: Mapping[str, Any], expert: int = 0
) -> Quantized:
    """If the tensor is a stack of experts, only that one."""
    values_name = f"{name}_packed" if f"{name}_packed" in checkpoint else name
    kind, own = checkpoint.dtype(values_name), expert if shape[2:] else ...
    if kind == "U8":
        return _fp4(checkpoint, name, values_name, shape, own)
    scales, group_size = _scales(checkpoint, name, shape, quantization, expert)
    if kind not in ("I32", "I8"):
        return Quantized.in_groups(FP8, checkpoint.read_bytes(name, "F8_E4M3", *shape)[own], scales, group_size)
    weight = _integers(checkpoint, name, shape, scales, group_size)
    if checkpoint.dtype(f"{name}_scale") == "F32":
        return replace(weight, scheme=replace(weight.scheme, name=f"{weight.scheme.name}_fp32", scales="float32"))
    return replace(weight, scales=scales.astype(np.float16))


def _scales(
    checkpoint: Checkpoint, name: str, shape: tuple[int, ...], quantization: Mapping[str, Any], expert: int
) -> tuple[NDArray[np.float32], int]:
    """Each output's scales, and the inputs for each. They are stored by tensor, by output, by group or by block."""
    *stack, num_outputs, num_inputs = shape
    scale_name = next(name + ending for ending in _SCALES if name + ending in checkpoint)
    stored = checkpoint.shape(scale_name) or ()
    if math.prod(stored) in (math.prod(stack), math.prod(stack) * num_outputs) and stored[len(stack) + 1 :] in (
        (),
        (1,),
    ):
        scales = to_float32(checkpoint.read(scale_name, *stored)).reshape(math.prod(stack), -1, 1)[
            expert if stack else 0
        ]
        return np.broadcast_to(scales, (num_outputs, 1)), num_inputs
    schemes = weight_schemes(quantization)
    blocks = [quantization.get("weight_block_size"), *(own.get("block_structure") for own in schemes)]
    blocks += [*((1, own.get("group_size")) for own in schemes if own.get("group_size")), _FP8_BLOCK]
    sizes: dict[Any, Any] = {
        (-(-num_outputs // rows), -(-num_inputs // size)): (rows, size) for rows, size in filter(None, blocks[::-1])
    }
    counts = stored[-2:] if stored[-2:] in sizes else [*sizes][-1]
    (height, width), scales = sizes[counts], checkpoint.read(scale_name, *stack, *counts)[expert if stack else ...]
    return to_float32(scales).repeat(height, 0)[:num_outputs], width


def _integers(
    checkpoint: Checkpoint, name: str, shape: tuple[int, ...], scales: NDArray[np.float32], group_size: int
) -> Quantized:
    """Packed values are unsigned, with the lowest bits first. Zero points are packed along the outputs."""
    (num_outputs, num_inputs), zero_name = shape[-2:], f"{name}_zero_point"
    if f"{name}_packed" not in checkpoint:
        weight = Quantized.in_groups(INT8, checkpoint.read_bytes(name, "I8", *shape) ^ 128, scales, group_size)
    elif checkpoint.shape(f"{name}_packed") == (num_outputs, -(-num_inputs // 4)):
        values = checkpoint.read_integers(f"{name}_packed", num_outputs, -(-num_inputs // 4)).view(np.uint8)
        weight = Quantized.in_groups(INT8, values[:, :num_inputs], scales, group_size)
    else:
        values = nibbles(checkpoint.read_integers(f"{name}_packed", num_outputs, -(-num_inputs // 8)))[:, :num_inputs]
        zeros = np.full(scales.shape, 8, np.uint8)
        if checkpoint.dtype(zero_name) == "I32":
            zeros = nibbles(checkpoint.read_integers(zero_name, -(-num_outputs // 8), scales.shape[1]).T).T[
                :num_outputs
            ]
        elif zero_name in checkpoint:
            zeros += checkpoint.read_bytes(zero_name, "I8", *scales.shape)
        weight = Quantized.in_groups(INT4, values, scales, group_size, zeros=zeros)
    if weight.scheme is INT8 and zero_name in checkpoint and checkpoint.has_nonzero(zero_name):
        raise ConfigError(f"{name} has 8-bit zero points, which only option.engine=transformers takes")
    if f"{name}_g_idx" not in checkpoint:
        return weight
    groups = checkpoint.read_integers(f"{name}_g_idx", num_inputs).copy()
    if not 0 <= groups.min() <= groups.max() < scales.shape[1]:
        raise ConfigError(f"{name}_g_idx names a group that has no scale")
    return replace(weight, groups=groups)


def _fp4(checkpoint: Checkpoint, name: str, values_name: str, shape: tuple[int, ...], own: Any) -> Quantized:
    """NVFP4 has an FP8 scale for 16 inputs, and one more for the tensor. MXFP4 has a power of two for 32."""
    *rows, num_inputs = shape
    values = nibbles(checkpoint.read_bytes(values_name, "U8", *rows, num_inputs // 2)[own])
    if checkpoint.dtype(f"{name}_scale") == "U8":
        exponents = checkpoint.read_bytes(f"{name}_scale", "U8", *rows, num_inputs // RUN)[own]
        return Quantized.in_groups(MXFP4, values, fp4_scales(exponents))
    scales = E4M3[checkpoint.read_bytes(f"{name}_scale", "F8_E4M3", *rows, num_inputs // NVFP4.run)[own]] / 2
    divides = f"{name}_global_scale" in checkpoint
    overall_name = f"{name}_global_scale" if divides else f"{name}_scale_2"
    overall = to_float32(checkpoint.read(overall_name, *(checkpoint.shape(overall_name) or ()))).reshape(-1)
    overall = overall[own if len(overall) > 1 else 0]
    return Quantized.in_groups(NVFP4, values, scales / overall if divides else scales * overall)
