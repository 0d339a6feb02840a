"""Each kernel in plain PyTorch: the reference that it is checked against, and the fallback if it fails."""

import torch
from torch import Tensor
from torch.nn import functional

from headrace.kernels.gpu.int8_cache import dequantize
from headrace.kernels.gpu.step import GpuStep
from headrace.kernels.quantized import FP4_LEVELS

GOLDEN, FIRST_MIX, SECOND_MIX = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
MAX_NOISE = 40.0  # Above any noise from 52 random bits. It replaces the infinity that float32 may round to.

_MAX_SCORES = 1 << 25  # Held at once. Memory profiling runs no long context, so it leaves no room for more.


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    step: GpuStep,
    scale: float,
    window: int | None,
    cap: float | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """The query and the result are [row, head, dimension]. The step's own keys are in the cache already."""
    results = []
    chunks = query.transpose(0, 1)[None].split_with_sizes(step.lengths, 2)
    for own, (slots, visible) in zip(chunks, step.views(window), strict=True):
        key, value = (dequantize(store.index_select(1, slots), query.dtype)[None] for store in (keys, values))
        if visible is None or (most := max(1, _MAX_SCORES // (own.shape[1] * len(slots)))) >= len(visible):
            results.append(_attend_to(own, key, value, visible, scale, cap, sinks))
        else:
            parts = zip(torch.split(own, most, 2), torch.split(visible, most), strict=True)
            results += [_attend_to(rows, key, value, mask, scale, cap, sinks) for rows, mask in parts]
    return (torch.cat(results, 1) if results[1:] else results[0]).transpose(0, 1).contiguous()


def add_and_norm(hidden: Tensor, update: Tensor, gain: Tensor | None, weight: Tensor | None, epsilon: float) -> Tensor:
    """Adds `update` to `hidden`, which is float32, and multiplies by `gain`. The result has the type of `update`."""
    hidden = hidden.add_(update) if gain is None else hidden.add_(update).mul_(gain)
    return (hidden.clone() if weight is None else norm(hidden, weight, epsilon)).to(update.dtype)


def norm(rows: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return (_normed(rows.float(), epsilon) * weight).to(rows.dtype)


def rope_and_store(
    qkv: Tensor,
    cos_sin: Tensor,
    keys: Tensor,
    values: Tensor,
    step: GpuStep,
    norm_weights: Tensor | None,
    epsilon: float,
    norms_values: bool,
) -> None:
    """Applies RoPE to the queries in place and to the keys, then writes keys and values to the KV cache.

    `qkv` is [row, head, dimension], and `cos_sin` has each row's cosines and then its sines.
    `norm_weights` are the QK norm's: for the queries, then for the keys, if there are any. The values' norm has none.
    """
    query, key, value = qkv.split_with_sizes([qkv.shape[1] - len(keys) - len(values), len(keys), len(values)], 1)
    cos, sin = cos_sin[:, None].chunk(2, -1)

    def with_rope(heads: Tensor, number: int) -> Tensor:
        low, high = (
            heads.float() if norm_weights is None else _normed(heads.float(), epsilon) * norm_weights[number]
        ).chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(qkv.dtype)

    query.copy_(with_rope(query, 0))
    value = _normed(value.float(), epsilon).to(qkv.dtype) if norms_values else value
    is_real = step.slots >= 0
    for store, new in ((keys, with_rope(key, -1)), (values, value)):
        store[:, step.slots[is_real]] = new[is_real].transpose(0, 1)


def gate(gate_up: Tensor, slope: float, cube: float, limit: float, up_offset: float) -> Tensor:
    """The activation of each row's first half, times its second."""
    first, second = gate_up.float().chunk(2, -1)
    first, second = first.clamp(max=limit), second.clamp(-limit, limit) + up_offset
    return (first * torch.sigmoid(first * (slope + cube * first * first)) * second).to(gate_up.dtype)


def matmul(
    inputs: Tensor, weight: Tensor, scales: Tensor | None, offsets: Tensor | None, experts: Tensor | None
) -> Tensor:
    """`weight` is [expert, output, input]. With `experts`, each tile of rows uses its own expert, or none.

    Quantised weights are int8, or as uint8 either FP8 or nibbles, with a run's first half in the low ones. `scales` has
    one for each output, or for each run of 16 or 32 inputs. `offsets` are uint8 zero points, or else minimums to
    subtract after scaling. Nibbles with no offsets are FP4.
    """

    def expert_matmul(rows: Tensor, expert: int) -> Tensor:
        if expert == len(weight):
            return rows.new_zeros((len(rows), weight.shape[1]))
        own = weight[expert]
        if scales is not None:
            scale = scales[expert].view(len(own), -1, 1).float()
            levels = own.view(*scale.shape[:2], -1)
            if own.shape[1] < rows.shape[1]:
                levels = torch.cat([levels & 15, levels >> 4], 2).long()
                levels = levels.new_tensor(FP4_LEVELS)[levels] if offsets is None else levels
            elif own.dtype == torch.uint8:
                levels = levels.view(torch.float8_e4m3fn).float()
            offset = scale * 0 if offsets is None else offsets[expert, :, :, None]
            own = ((levels - offset) * scale if offset.dtype == torch.uint8 else levels * scale - offset).flatten(1)
        return rows @ own.to(rows.dtype).T

    if experts is None:
        return expert_matmul(inputs, 0)
    return torch.cat([*map(expert_matmul, inputs.chunk(len(experts)), experts.tolist())])


def convolve(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, step: GpuStep, applies_silu: bool
) -> Tensor:
    """A causal convolution of each channel. A state has the input of position p in its row p % width."""
    results, width = [], weight.shape[1]
    for chunk, rows in zip(step.batch, inputs.split_with_sizes(step.lengths), strict=True):
        ring, saved = (
            states[chunk.state_id].clone() if chunk.start else torch.zeros_like(states[0]),
            dict(chunk.saved_states),
        )
        for position, row in enumerate(rows, chunk.start):
            ring[position % width] = row
            results.append((ring.roll(-1 - position % width, 0) * weight.T).sum(0))
            if position + 1 in saved:
                states[saved[position + 1]] = ring
    out = torch.stack(results) if bias is None else torch.stack(results) + bias
    return (functional.silu(out) if applies_silu else out).to(inputs.dtype)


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


def selective_scan(
    convolved: Tensor, z_dt: Tensor, scalars: Tensor, states: Tensor, step: GpuStep, min_dt: float, max_dt: float
) -> Tensor:
    """`layers/mamba.py` up to its norm, as [row, head, dimension] in float32. `scalars` are A_log, dt_bias and D."""
    _, num_heads, state_size, head_size = states.shape
    width, (a_log, dt_bias, skip) = num_heads * head_size, scalars.chunk(3)
    x, z = (torch.unflatten(rows[:, :width].float(), 1, (num_heads, -1)) for rows in (convolved, z_dt))
    groups = torch.unflatten(convolved[:, width:].float(), 1, (2, -1, state_size))
    b, c = groups.repeat_interleave(num_heads // groups.shape[2], 2).unbind(1)
    dt, results = functional.softplus(z_dt[:, width:].float() + dt_bias).clamp(min_dt, max_dt), list[Tensor]()
    decays, inputs = torch.exp(-a_log.exp() * dt), x * dt[:, :, None]
    for chunk in step.batch:
        state, saved = states[chunk.state_id] if chunk.start else torch.zeros_like(states[0]), dict(chunk.saved_states)
        for position in range(chunk.start, chunk.end):
            row = len(results)
            state = state * decays[row, :, None, None] + b[row, :, :, None] * inputs[row, :, None]
            results.append((state * c[row, :, :, None]).sum(1))
            if position + 1 in saved:
                states[saved[position + 1]] = state
    return (torch.stack(results) + x * skip[:, None]) * functional.silu(z)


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
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visible: Tensor | None,
    scale: float,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    if cap or sinks is not None:
        key, value = (heads.repeat_interleave(query.shape[1] // heads.shape[1], 1) for heads in (key, value))
        scores = query.float() @ key.float().mT * scale
        scores = cap * torch.tanh(scores / cap) if cap else scores
        scores = scores if visible is None else scores.masked_fill(~visible, -torch.inf)
        weights = scores.softmax(-1)
        if sinks is not None:
            weights = weights * torch.sigmoid(scores.logsumexp(-1, keepdim=True) - sinks[:, None, None])
        return (weights.to(value.dtype) @ value)[0]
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
