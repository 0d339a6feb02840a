"""The matmuls that PyTorch lacks: grouped over experts, or with weights that are dequantised in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.gpu.launching import launch, takes_large_tiles
from headrace.kernels.quantized import RUN

_ENOUGH_PROGRAMS = 512  # About four for each SM of a large GPU.
_MAX_SPLITS = 8


def matmul(
    inputs: Tensor, weight: Tensor, scales: Tensor | None, offsets: Tensor | None, experts: Tensor | None
) -> Tensor:
    (num_rows, num_inputs), (num_experts, num_outputs, num_stored) = inputs.shape, weight.shape
    rows = 16 if num_rows <= 32 or not takes_large_tiles(inputs.device) else 64
    rows = rows if experts is None else num_rows // len(experts)
    # With few rows the matmul is memory-bound, and narrow tiles make enough programs to use the bandwidth.
    outputs, depth = (32, 256) if rows == 16 else (128, 64)
    if not takes_large_tiles(inputs.device):
        outputs, depth = 32, 32
    depth = max(RUN, depth * 2 // max(2, inputs.itemsize))
    # If they are still too few, the inputs are split too. The parts are added afterwards, in a fixed order.
    wanted = _ENOUGH_PROGRAMS // triton.cdiv(num_outputs, outputs) if num_rows <= 32 and experts is None else 1
    num_splits = max(1, min(wanted, _MAX_SPLITS, num_inputs // (2 * depth)))
    out = inputs.new_empty((num_splits, num_rows, num_outputs), dtype=torch.float32 if num_splits > 1 else None)
    launch(
        _matmul,
        (triton.cdiv(num_rows, rows), triton.cdiv(num_outputs, outputs), num_splits),
        *(inputs, weight, scales, offsets, experts, out, num_rows),
        **{"NUM_EXPERTS": num_experts, "NUM_OUTPUTS": num_outputs, "NUM_INPUTS": num_inputs},
        **{
            "ROWS": rows,
            "OUTPUTS": outputs,
            "DEPTH": depth,
            "SPAN": triton.cdiv(num_inputs, depth * num_splits) * depth,
        },
        RUN=num_inputs // scales.shape[2] if scales is not None and scales.dim() == 3 else 0,
        HAS_NIBBLES=num_stored < num_inputs,
    )
    return out.sum(0).to(inputs.dtype) if num_splits > 1 else out[0]


@triton.jit(do_not_specialize=["num_rows"])
def _matmul(
    inputs: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    experts: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    NUM_OUTPUTS: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPAN: tl.constexpr,
    RUN: tl.constexpr,
    HAS_NIBBLES: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    outputs = (tl.program_id(1).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS))[None, :]
    is_row, is_output = rows < num_rows, outputs < NUM_OUTPUTS
    expert = tl.full((), 0, tl.int64) if experts is None else tl.load(experts + tl.program_id(0))
    columns, sums = expert * NUM_OUTPUTS + outputs, tl.zeros((ROWS, OUTPUTS), tl.float32)
    PARTS: tl.constexpr = 2 if HAS_NIBBLES else 1  # Weights in each stored element.
    if expert < NUM_EXPERTS:
        for start in range(0, SPAN, DEPTH):
            first = tl.program_id(2) * SPAN + start
            places = first // PARTS + tl.arange(0, DEPTH // PARTS)
            is_place = places < NUM_INPUTS // PARTS
            stored = tl.load(
                weight + columns * (NUM_INPUTS // PARTS) + places[:, None], is_output & is_place[:, None], 0
            )
            if RUN:
                runs = first // RUN + tl.arange(0, DEPTH // RUN)[:, None]
                at_runs, is_run = columns * (NUM_INPUTS // RUN) + runs, is_output & (runs < NUM_INPUTS // RUN)
                stored = tl.reshape(stored, (DEPTH // RUN, RUN // PARTS, OUTPUTS))
                scale = tl.load(scales + at_runs, is_run, 0.0)[:, None, :]
                offset = None if offsets is None else tl.load(offsets + at_runs, is_run, 0)[:, None, :]
            for part in tl.static_range(PARTS):
                dims = places // (RUN // 2) * RUN + places % (RUN // 2) + part * (RUN // 2) if HAS_NIBBLES else places
                left = tl.load(inputs + rows * NUM_INPUTS + dims[None, :], is_row & is_place[None, :], 0.0)
                if HAS_NIBBLES:
                    right = _scaled_nibbles((stored >> 4 * part) & 15, scale, offset, left.dtype)
                else:
                    right = _fp8_levels(stored) if stored.dtype == tl.uint8 else stored
                    if RUN:
                        right = right.to(tl.float32) * scale.to(tl.float32)
                        right = right if offset is None else right - offset.to(tl.float32)
                right = tl.reshape(right, (DEPTH // PARTS, OUTPUTS)).to(left.dtype)
                sums = tl.dot(left, right, sums, input_precision="ieee")
        if scales is not None and not RUN:
            sums *= tl.load(scales + columns, is_output, 0.0)
    tl.store(out + (tl.program_id(2) * num_rows + rows) * NUM_OUTPUTS + outputs, sums, is_row & is_output)


@triton.jit
def _scaled_nibbles(nibbles: tl.tensor, scale: tl.tensor, offset: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if offset is None:
        weights = _fp4_levels(nibbles) * scale.to(tl.float32)
    elif offset.dtype != tl.uint8:
        weights = nibbles.to(tl.float32) * scale.to(tl.float32) - offset.to(tl.float32)
    elif dtype == tl.float32:
        weights = (nibbles.to(tl.float32) - offset.to(tl.float32)) * scale.to(tl.float32)
    else:  # Under this exponent a 16-bit float's last bit counts 1, so no conversion is needed, and pairs go together.
        EXPONENT: tl.constexpr = 0x6400 if dtype == tl.float16 else 0x4300
        values = (nibbles.to(tl.uint16) | EXPONENT).to(dtype, bitcast=True)
        weights = (values - (offset.to(tl.uint16) | EXPONENT).to(dtype, bitcast=True)) * scale.to(dtype)
    return weights


@triton.jit
def _fp4_levels(nibbles: tl.tensor) -> tl.tensor:
    """FP4_LEVELS[nibbles]. A nibble's sign, exponent and mantissa, placed in a float16, are the level times 2**-15."""
    bits = nibbles.to(tl.uint16)
    return (((bits & 8) << 12) | ((bits & 7) << 9)).to(tl.float16, bitcast=True).to(tl.float32) * 32768.0


@triton.jit
def _fp8_levels(stored: tl.tensor) -> tl.tensor:
    """The same for E4M3, which cards before sm_89 cannot convert."""
    bits = stored.to(tl.uint16)
    return (((bits & 128) << 8) | ((bits & 127) << 7)).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
