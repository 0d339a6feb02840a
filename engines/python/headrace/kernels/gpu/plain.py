"""Each kernel in plain PyTorch: the reference that it is checked against, and the fallback if it fails."""

import torch
from torch import Tensor
from torch.nn import functional

from headrace.kernels.gpu.step import GpuStep
from headrace.kernels.int4 import RUN

GOLDEN, FIRST_MIX, SECOND_MIX = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
MAX_NOISE = 40.0  # Above any noise from 52 random bits. It replaces the infinity that float32 may round to.

_MAX_SCORES = 1 << 25  # Held at once. Memory profiling runs no long context, so it leaves no room for more.


def attend(
    query: Tensor, keys: Tensor, values: Tensor, step: GpuStep, scale: float, window: int | None, cap: float | None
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


def add_and_norm(hidden: Tensor, update: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Adds `update` to `hidden`, which is float32. The result has the type of `update`."""
    return (_normed(hidden.add_(update), epsilon) * weight).to(update.dtype)


def rope_and_store(
    qkv: Tensor,
    cos_sin: Tensor,
    keys: Tensor,
    values: Tensor,
    step: GpuStep,
    norm_weights: Tensor | None,
    epsilon: float,
) -> None:
    """Applies RoPE to the queries in place and to the keys, then writes keys and values to the KV cache.

    `qkv` is [row, head, dimension], and `cos_sin` has each row's cosines and then its sines.
    `norm_weights` are the QK norm's: for the queries, then for the keys.
    """
    query, key, value = qkv.split_with_sizes([qkv.shape[1] - 2 * len(keys), len(keys), len(keys)], 1)
    cos, sin = cos_sin[:, None].chunk(2, -1)

    def with_rope(heads: Tensor, number: int) -> Tensor:
        low, high = (
            heads.float() if norm_weights is None else _normed(heads.float(), epsilon) * norm_weights[number]
        ).chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(qkv.dtype)

    query.copy_(with_rope(query, 0))
    is_real = step.slots >= 0
    for store, new in ((keys, with_rope(key, 1)), (values, value)):
        store[:, step.slots[is_real]] = new[is_real].transpose(0, 1)


def gate(gate_up: Tensor, slope: float, cube: float) -> Tensor:
    """The activation of each row's first half, times its second."""
    first, second = gate_up.float().chunk(2, -1)
    return (first * torch.sigmoid(first * (slope + cube * first * first)) * second).to(gate_up.dtype)


def matmul(
    inputs: Tensor, weight: Tensor, scales: Tensor | None, zeros: Tensor | None, experts: Tensor | None
) -> Tensor:
    """`weight` is [expert, output, input]. With `experts`, each tile of rows uses its own expert, or none.

    Int8 has a float32 scale for each output. Int4 has a float16 scale and a zero point for each RUN of inputs.
    A run's first half is in the low nibbles of its bytes.
    """

    def expert_matmul(rows: Tensor, expert: int) -> Tensor:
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
        return expert_matmul(inputs, 0)
    return torch.cat([*map(expert_matmul, inputs.chunk(len(experts)), experts.tolist())])


def convolve(inputs: Tensor, weight: Tensor, states: Tensor, step: GpuStep) -> Tensor:
    """SiLU of a causal convolution of each channel. A state has the input of position p in its row p % width."""
    results, width = [], weight.shape[1]
    for chunk, rows in zip(step.batch, inputs.split_with_sizes(step.lengths), strict=True):
        ring, saved = (
            states[chunk.state_id].clone() if chunk.start else torch.zeros_like(states[0]),
            dict(chunk.saved_states),
        )
        for position, row in enumerate(rows, chunk.start):
            ring[position % width] = row
            results.append(functional.silu((ring.roll(-1 - position % width, 0) * weight.T).sum(0)))
            if position + 1 in saved:
                states[saved[position + 1]] = ring
    return torch.stack(results).to(inputs.dtype)


def delta_rule(qkv: Tensor, ba: Tensor, decay: Tensor, states: Tensor, step: GpuStep) -> Tensor:
    """The scan of `layers/delta_net.py`, to [row, head, dimension] in float32. `decay` is A_log and then dt_bias."""
    _, num_heads, key_size, value_size = states.shape
    num_key_dims = (qkv.shape[1] - num_heads * value_size) // 2
    *keyed, values = qkv.float().split_with_sizes([num_key_dims, num_key_dims, num_heads * value_size], 1)
    heads = (
        part.view(len(qkv), -1, key_size).repeat_interleave(num_heads * key_size // num_key_dims, 1) for part in keyed
    )
    queries, keys = (head * torch.rsqrt(head.square().sum(-1, keepdim=True) + 1e-6) for head in heads)
    (b, a), (a_log, dt_bias) = ba.float().chunk(2, 1), decay.chunk(2)
    factors, results = torch.exp(-a_log.exp() * functional.softplus(a + dt_bias)), list[Tensor]()
    for chunk in step.batch:
        state, saved = states[chunk.state_id] if chunk.start else torch.zeros_like(states[0]), dict(chunk.saved_states)
        for position in range(chunk.start, chunk.end):
            row = len(results)
            state, key = state * factors[row, :, None, None], keys[row, :, :, None]
            error = values[row].view(num_heads, value_size) - (state * key).sum(1)
            state = state + key * (error * b[row, :, None].sigmoid())[:, None]
            results.append((state * queries[row, :, :, None]).sum(1) * key_size**-0.5)
            if position + 1 in saved:
                states[saved[position + 1]] = state
    return torch.stack(results)


def gated_norm(heads: Tensor, gate: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """The RMSNorm of each head, times SiLU of its gate, in the gate's shape and type."""
    return ((_normed(heads, epsilon) * weight).flatten(1) * functional.silu(gate.float())).to(gate.dtype)


def perturb(weights: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """Divides each weight by exponential noise, from the CPU sampler's hash of seed, position and token id."""
    stream = _scramble(_scramble(seeds) + positions)
    bits = _scramble(stream[:, None] + torch.arange(weights.shape[1], device=weights.device) * _signed(GOLDEN))
    uniform = (_shifted(bits, 12).float() + 0.5) * 2.0**-52
    return weights / (-torch.log1p(-uniform)).clamp(max=MAX_NOISE)


def _attend_to(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, scale: float, cap: float | None
) -> Tensor:
    if cap:
        key, value = (heads.repeat_interleave(query.shape[1] // heads.shape[1], 1) for heads in (key, value))
        scores = cap * torch.tanh(query.float() @ key.float().mT * (scale / cap))
        scores = scores if visible is None else scores.masked_fill(~visible, -torch.inf)
        return (scores.softmax(-1).to(value.dtype) @ value)[0]
    # A decode token's query heads become rows under their KV head, so that no key has to be repeated.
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
