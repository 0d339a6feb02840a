"""Products with int8 weights, which are widened in registers. The inputs stay as they are."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.gpu.launching import launch, takes_large_tiles


def multiply_int8(inputs: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    num_rows, (num_outputs, num_inputs) = len(inputs), weight.shape
    out = inputs.new_empty((num_rows, num_outputs))
    # With few rows the weights' bytes are the limit, and narrow tiles make enough programs to fetch them.
    rows, outputs, depth = (16, 32, 256) if num_rows <= 32 else (64, 128, 64)
    if not takes_large_tiles(inputs.device):
        rows, outputs, depth = 16, 32, 32
    launch(
        _multiply,
        (triton.cdiv(num_rows, rows), triton.cdiv(num_outputs, outputs)),
        *(inputs, weight, scales, out, num_rows),
        **{"NUM_OUTPUTS": num_outputs, "NUM_INPUTS": num_inputs, "ROWS": rows, "OUTPUTS": outputs, "DEPTH": depth},
    )
    return out


@triton.jit(do_not_specialize=["num_rows"])
def _multiply(
    inputs: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    num_rows: tl.tensor,
    NUM_OUTPUTS: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    outputs = (tl.program_id(1).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS))[None, :]
    sums = tl.zeros((ROWS, OUTPUTS), tl.float32)
    for first in range(0, NUM_INPUTS, DEPTH):
        dims = first + tl.arange(0, DEPTH)
        is_dim = dims < NUM_INPUTS
        left = tl.load(inputs + rows * NUM_INPUTS + dims[None, :], (rows < num_rows) & is_dim[None, :], 0.0)
        right = tl.load(weight + outputs * NUM_INPUTS + dims[:, None], (outputs < NUM_OUTPUTS) & is_dim[:, None], 0)
        sums = tl.dot(left, right.to(left.dtype), sums, input_precision="ieee")
    sums *= tl.load(scales + outputs, outputs < NUM_OUTPUTS, 0.0)
    tl.store(out + rows * NUM_OUTPUTS + outputs, sums, (rows < num_rows) & (outputs < NUM_OUTPUTS))
