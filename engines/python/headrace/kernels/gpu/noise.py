"""The noise for Gumbel-max sampling."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.kernels.gpu import plain
from headrace.kernels.gpu.launching import launch

_GOLDEN, _FIRST_MIX, _SECOND_MIX = map(tl.constexpr, (plain.GOLDEN, plain.FIRST_MIX, plain.SECOND_MIX))
_MAX_NOISE = tl.constexpr(plain.MAX_NOISE)
_WIDTH = 1024


def perturb(weights: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    out, (num_rows, size) = torch.empty_like(weights), weights.shape
    launch(_perturb, (num_rows, triton.cdiv(size, _WIDTH)), weights, seeds, positions, out, SIZE=size, WIDTH=_WIDTH)
    return out


@triton.jit
def _perturb(
    weights: tl.tensor, seeds: tl.tensor, positions: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    row, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    stream = _scramble(_scramble(tl.load(seeds + row).to(tl.uint64)) + tl.load(positions + row).to(tl.uint64))
    uniform = ((_scramble(stream + ids.to(tl.uint64) * _GOLDEN) >> 12).to(tl.float32) + 0.5) * 2.0**-52
    # The smallest values decide the rare tokens, and there the logarithm would lose every digit.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    noise = tl.where(uniform < 0.02, series, tl.minimum(-tl.log(1 - uniform), _MAX_NOISE))
    tl.store(out + row * SIZE + ids, tl.load(weights + row * SIZE + ids, ids < SIZE) / noise, ids < SIZE)


@triton.jit
def _scramble(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 30)) * _FIRST_MIX
    bits = (bits ^ (bits >> 27)) * _SECOND_MIX
    return bits ^ (bits >> 31)
