"""Reads one expert out of a tensor in which all of a layer's experts are stacked."""

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from headrace.checkpoints.safetensors import Checkpoint
from headrace.kernels.quantized import MXFP4, RUN, Quantized, Weight, fp4_scales, nibbles

Read = Callable[[str, tuple[int, ...], int], Weight]  # By a stack's name and shape, and the expert.


def read_stacked(
    checkpoint: Checkpoint, name: str, expert: int, shape: tuple[int, int, int], read: Read
) -> Weight | None:
    """`name` has "{}" for the expert's number, and `shape` is [experts, outputs, inputs]. None if there is no stack."""
    prefix, leaf = name.split(".{}.")
    stack, (num_experts, num_outputs, num_inputs) = f"{prefix}.{leaf}", shape
    if f"{stack}_blocks" in checkpoint:
        return _mxfp4(checkpoint, stack, expert, shape)
    if f"{stack}.weight" in checkpoint:
        return read(f"{stack}.weight", shape, expert)
    if stack in checkpoint and _is_transposed(checkpoint, prefix):
        stored = read(stack, (num_experts, num_inputs, num_outputs), expert)
        return stored.transposed() if isinstance(stored, Quantized) else stored.T
    if stack in checkpoint:
        return read(stack, shape, expert)
    if leaf not in ("gate_proj", "up_proj"):
        return None
    both = read_stacked(
        checkpoint, f"{prefix}.{{}}.gate_up_proj", expert, (num_experts, 2 * num_outputs, num_inputs), read
    )
    first = num_outputs if leaf == "up_proj" else 0
    return None if both is None else both[first : first + num_outputs, :]


def read_stacked_bias(checkpoint: Checkpoint, name: str, expert: int, shape: tuple[int, int]) -> NDArray[Any] | None:
    stack = name.replace(".{}", "") + "_bias"
    return checkpoint.read(stack, *shape)[expert] if stack in checkpoint else None


def _is_transposed(checkpoint: Checkpoint, prefix: str) -> bool:
    """gpt-oss and Qwen3-VL store [inputs, outputs]. One tensor may be square, but the two together always tell."""
    gate_up, down = checkpoint.shape(f"{prefix}.gate_up_proj"), checkpoint.shape(f"{prefix}.down_proj")
    return bool(gate_up and down and gate_up[1:] == (down[-1], 2 * down[1]))


def _mxfp4(checkpoint: Checkpoint, stack: str, expert: int, shape: tuple[int, int, int]) -> Quantized:
    """Each block of 32 weights has a power of two as its scale. A byte's low nibble is the earlier weight."""
    num_experts, num_outputs, num_inputs = shape
    by_block = num_experts, num_outputs, num_inputs // RUN
    pairs = checkpoint.read_bytes(f"{stack}_blocks", "U8", *by_block, RUN // 2)[expert].reshape(num_outputs, -1)
    exponents = checkpoint.read_bytes(f"{stack}_scales", "U8", *by_block)[expert]
    return Quantized.in_groups(MXFP4, nibbles(pairs), fp4_scales(exponents))
