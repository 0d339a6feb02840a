"""What each kernel computes, in plain PyTorch: its reference, and its stand-in if it fails the check."""

import torch
from torch import Tensor
from torch.nn import functional

from headrace.kernels.gpu.step import Step
from headrace.kernels.int4 import RUN

GOLDEN, FIRST_MIX, SECOND_MIX = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
MAX_NOISE = 40.0  # More than 52 bits can give. It stands in for the infinity that float32 may round to.

_MAX_SCORES = 1 << 25  # At once: the cache was sized without a long context in its trial.


def attend(
    query: Tensor, keys: Tensor, values: Tensor, step: Step, scale: float, window: int | None, cap: float | None
) -> Tensor:
    """The query and the result are [row, head, dimension]. The step's own keys are in the cache already."""
    results = []
    chunks = query.transpose(0, 1)[None].split_with_sizes(step.lengths, 2)
    for own, (slots, visible) in zip(chunks, step.views(window), strict=True):
        key, value = (store.index_select(1, slots).to(query.dtype)[None] for store in (keys, values))
        if visible is None or (most := max(1, _MAX_SCORES // (own.shape[1] * len(slots)))) >= len(visible):
            results.append(_attend_to(own, key, value, visible, scale, cap))
        else:
            parts = zip(torch.split(own, most, 2), torch.split(visible, most), strict=True)
            results += [_attend_to(rows, key, value, mask, scale, cap) for rows, mask in parts]
    return (torch.cat(results, 1) if results[1:] else results[0]).transpose(0, 1).contiguous()


def add_and_norm(hidden: Tensor, delta: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    """Adds `delta` to `hidden`, which is float32. The result has the type of `delta`."""
    return (_normed(hidden.add_(delta), epsilon) * gain).to(delta.dtype)


def rotate_and_store(
    qkv: Tensor, turns: Tensor, keys: Tensor, values: Tensor, step: Step, gains: Tensor | None, epsilon: float
) -> None:
    """Rotates the queries in place, and caches the rotated keys and the values.

    `qkv` is [row, head, dimension], and `turns` has each row's cosines and then its sines.
    `gains` are those of a norm over each head: for the queries, then for the keys.
    """
    query, key, value = qkv.split_with_sizes([qkv.shape[1] - 2 * len(keys), len(keys), len(keys)], 1)
    cos, sin = turns[:, None].chunk(2, -1)

    def rotated(heads: Tensor, number: int) -> Tensor:
        low, high = (heads.float() if gains is None else _normed(heads.float(), epsilon) * gains[number]).chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(qkv.dtype)

    query.copy_(rotated(query, 0))
    is_real = step.slots >= 0
    for store, new in ((keys, rotated(key, 1)), (values, value)):
        store[:, step.slots[is_real]] = new[is_real].transpose(0, 1)


def gate(gate_up: Tensor, slope: float, cube: float) -> Tensor:
    """The activation of each row's first half, times its second."""
    first, second = gate_up.float().chunk(2, -1)
    return (first * torch.sigmoid(first * (slope + cube * first * first)) * second).to(gate_up.dtype)


def multiply(
    inputs: Tensor, weight: Tensor, scales: Tensor | None, zeros: Tensor | None, experts: Tensor | None
) -> Tensor:
    """`weight` is [expert, output, input]. With `experts`, each tile of rows has the one that is named for it, or none.

    Int8 has a float32 scale for each output. Int4 has a float16 scale and a zero for each RUN of an output's inputs,
    whose first half is in the low bits of its bytes.
    """

    def product(rows: Tensor, expert: int) -> Tensor:
        if expert == len(weight):
            return rows.new_zeros((len(rows), weight.shape[1]))
        own = weight[expert]
        if scales is not None and zeros is not None:
            pairs = own.view(len(own), -1, RUN // 2)
            levels = torch.cat([pairs & 15, pairs >> 4], 2).float()
            own = ((levels - zeros[expert, :, :, None]) * scales[expert, :, :, None]).flatten(1)
        elif scales is not None:
            own = own * scales[expert, :, None]
        return rows @ own.to(rows.dtype).T

    if experts is None:
        return product(inputs, 0)
    return torch.cat([*map(product, inputs.chunk(len(experts)), experts.tolist())])


def perturb(weights: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """Each weight over exponential noise: the CPU sampler's hash of its row's seed and position, and its column."""
    stream = _scramble(_scramble(seeds) + positions)
    bits = _scramble(stream[:, None] + torch.arange(weights.shape[1], device=weights.device) * _signed(GOLDEN))
    uniform = (_shifted(bits, 12).float() + 0.5) * 2.0**-52
    return weights / (-torch.log1p(-uniform)).clamp(max=MAX_NOISE)


def _attend_to(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, scale: float, cap: float | None
) -> Tensor:
    if cap:
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
        scores = cap * torch.tanh(query.float() @ key.float().mT * (scale / cap))
        scores = scores if visible is None else scores.masked_fill(~visible, -torch.inf)
        return (scores.softmax(-1).to(value.dtype) @ value)[0]
    # One token's query heads are rows against their key head, so that no key has to be repeated.
    rows = query.reshape(1, key.shape[1], -1, query.shape[3]) if visible is None else query
    result = functional.scaled_dot_product_attention(rows, key, value, visible, scale=scale, enable_gqa=rows is query)
    return result.reshape(*query.shape[1:3], -1)


def _normed(rows: Tensor, epsilon: float) -> Tensor:
    return rows * torch.rsqrt(rows.square().mean(-1, keepdim=True) + epsilon)


def _scramble(bits: Tensor) -> Tensor:
    """SplitMix64's finaliser. PyTorch has no unsigned arithmetic."""
    bits = (bits ^ _shifted(bits, 30)) * _signed(FIRST_MIX)
    bits = (bits ^ _shifted(bits, 27)) * _signed(SECOND_MIX)
    return bits ^ _shifted(bits, 31)


def _shifted(bits: Tensor, count: int) -> Tensor:
    return (bits >> count) & ((1 << (64 - count)) - 1)


def _signed(number: int) -> int:
    return number - (number >> 63 << 64)
