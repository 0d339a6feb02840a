"""The matmuls that PyTorch lacks: grouped over experts, or with weights that are dequantised in registers."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.gpu.launching import launch, takes_large_tiles
from headrace.kernels.int4 import RUN


def matmul(
    inputs: Tensor, weight: Tensor, scales: Tensor | None, zeros: Tensor | None, experts: Tensor | None
) -> Tensor:
    (num_rows, num_inputs), (num_experts, num_outputs, _) = inputs.shape, weight.shape
    out = inputs.new_empty((num_rows, num_outputs))
    rows = 16 if num_rows <= 32 or not takes_large_tiles(inputs.device) else 64
    rows = rows if experts is None else num_rows // len(experts)
    # With few rows the matmul is memory-bound, and narrow tiles make enough programs to use the bandwidth.
    outputs, depth = (32, 256) if rows == 16 else (128, 64)
    if not takes_large_tiles(inputs.device):
        outputs, depth = 32, 32
    launch(
        _matmul,
        (triton.cdiv(num_rows, rows), triton.cdiv(num_outputs, outputs)),
        *(inputs, weight, scales, zeros, experts, out, num_rows),
        **{"NUM_EXPERTS": num_experts, "NUM_OUTPUTS": num_outputs, "NUM_INPUTS": num_inputs},
        **{"ROWS": rows, "OUTPUTS": outputs, "DEPTH": max(RUN, depth * 2 // max(2, inputs.itemsize)), "RUN": RUN},
    )
    return out


@triton.jit(do_not_specialize=["num_rows"])
def _matmul(
    inputs: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    experts: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    NUM_OUTPUTS: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    outputs = (tl.program_id(1).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS))[None, :]
    is_row, is_output = rows < num_rows, outputs < NUM_OUTPUTS
    expert = tl.full((), 0, tl.int64) if experts is None else tl.load(experts + tl.program_id(0))
    columns, sums = expert * NUM_OUTPUTS + outputs, tl.zeros((ROWS, OUTPUTS), tl.float32)
    if expert < NUM_EXPERTS:
        for first in range(0, NUM_INPUTS, DEPTH):
            if weight.dtype.element_ty != tl.uint8:
                dims = first + tl.arange(0, DEPTH)
                left = tl.load(inputs + rows * NUM_INPUTS + dims[None, :], is_row & (dims < NUM_INPUTS)[None, :], 0.0)
                right = tl.load(
                    weight + columns * NUM_INPUTS + dims[:, None], is_output & (dims < NUM_INPUTS)[:, None], 0
                )
                sums = tl.dot(left, right.to(left.dtype), sums, input_precision="ieee")
            else:
                places, runs = first // 2 + tl.arange(0, DEPTH // 2), first // RUN + tl.arange(0, DEPTH // RUN)[:, None]
                is_place, is_run = places < NUM_INPUTS // 2, is_output & (runs < NUM_INPUTS // RUN)
                pairs = tl.load(
                    weight + columns * (NUM_INPUTS // 2) + places[:, None], is_output & is_place[:, None], 0
                )
                pairs = tl.reshape(pairs, (DEPTH // RUN, RUN // 2, OUTPUTS))
                scale = tl.load(scales + columns * (NUM_INPUTS // RUN) + runs, is_run, 0.0).to(tl.float32)[:, None, :]
                if zeros is not None:
                    zero = tl.load(zeros + columns * (NUM_INPUTS // RUN) + runs, is_run, 0).to(tl.float32)[:, None, :]
                for half in tl.static_range(2):
                    own = places // (RUN // 2) * RUN + places % (RUN // 2) + half * (RUN // 2)
                    part = tl.load(inputs + rows * NUM_INPUTS + own[None, :], is_row & is_place[None, :], 0.0)
                    nibbles = (pairs >> 4 * half) & 15
                    levels = _fp4_levels(nibbles) if zeros is None else nibbles.to(tl.float32) - zero
                    wide = tl.reshape(levels * scale, (DEPTH // 2, OUTPUTS))
                    sums = tl.dot(part, wide.to(part.dtype), sums, input_precision="ieee")
        if weight.dtype.element_ty == tl.int8:
            sums *= tl.load(scales + columns, is_output, 0.0)
    tl.store(out + rows * NUM_OUTPUTS + outputs, sums, is_row & is_output)


@triton.jit
def _fp4_levels(nibbles: tl.tensor) -> tl.tensor:
    """FP4_LEVELS[nibbles]. A nibble's sign, exponent and mantissa, placed in a float16, are the level times 2**-15."""
    bits = nibbles.to(tl.uint16)
    return (((bits & 8) << 12) | ((bits & 7) << 9)).to(tl.float16, bitcast=True).to(tl.float32) * 32768.0
