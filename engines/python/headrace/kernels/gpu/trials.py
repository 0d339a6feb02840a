"""Random test arguments for each kernel, at a model's own sizes. They cover every variant that a kernel compiles to."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from headrace.contracts.runner import Chunk
from headrace.kernels.gpu.int8_cache import quantize
from headrace.kernels.gpu.launching import takes_large_tiles
from headrace.kernels.gpu.step import BLOCK_SIZE, GpuStep

Arguments = tuple[Any, ...]
Spans = Sequence[tuple[int, int]]
"""Each chunk's start and length."""

_EPSILON = 1e-5
_NUM_STATES = 6
_FEW_SPANS: list[Spans] = [[(70, 1)], [(0, 5), (21, 3)]]
_UNSPLIT_PROGRAMS = 1300  # With this many programs, no GPU splits the keys.


@dataclass(frozen=True, slots=True)
class Heads:
    num_query: int
    num_kv: int
    key_size: int
    value_size: int


class Trials:
    """Each kernel has a method of the same name, which yields its test arguments."""

    def __init__(self, device: torch.device, dtype: torch.dtype, seed: int = 0) -> None:
        self._device = device
        self._dtype = dtype
        self._random = random.Random(seed)
        self._noise = torch.Generator(device).manual_seed(seed)

    def of(self, kernel: str, all_sizes: Iterable[tuple[Any, ...]]) -> Iterator[Arguments]:
        for sizes in all_sizes:
            yield from getattr(self, kernel)(*sizes)

    def attend(
        self,
        heads: Heads,
        cache_dtype: torch.dtype,
        cap: float | None,
        batches: Sequence[Spans] = (),
        has_sinks: bool = False,
    ) -> Iterator[Arguments]:
        crowd = [(n % 20, 1) for n in range(_UNSPLIT_PROGRAMS // heads.num_kv)]
        large = [[(3000, 1)], [(500, 1), *crowd], [(30, 70), *crowd]]
        large = large if self._device.type == "cuda" else []  # The interpreter would take minutes.
        for spans in batches or (*_FEW_SPANS, *large):
            step, num_slots = self._step(spans)
            query = self._normal(len(step.slots), heads.num_query + 2 * heads.num_kv, heads.key_size)
            keys, values = (self._normal(heads.num_kv, num_slots, n) for n in (heads.key_size, heads.value_size))
            is_int8 = cache_dtype == torch.int8
            stores = (quantize(own) if is_int8 else self._written(own.to(cache_dtype), step) for own in (keys, values))
            arguments = (query[:, : heads.num_query], *stores, step, 2 * heads.key_size**-0.5)
            sinks = self._normal(heads.num_query).float() if has_sinks else None
            yield from ((*arguments, window, cap, sinks) for window in (None, self._random.randint(1, 40)))

    def add_and_norm(self, size: int, has_gain: bool = False, has_norm: bool = True) -> Iterator[Arguments]:
        gain, weight = (self._normal(n).float() if has else None for n, has in ((1, has_gain), (size, has_norm)))
        yield self._normal(3, size).float(), self._normal(3, size), gain, weight, _EPSILON

    def norm(self, size: int) -> Iterator[Arguments]:
        for rows in (self._normal(3, size), self._normal(3, size).float()):
            yield rows, self._normal(size).float(), _EPSILON

    def rope_and_store(
        self, heads: Heads, has_qk_norm: bool, norms_values: bool = False, has_values: bool = True
    ) -> Iterator[Arguments]:
        (step, num_slots), size = self._step([(14, 3), (40, 1)], num_padding=1), heads.key_size
        counts = heads.num_kv, heads.num_kv * has_values
        qkv, cos_sin = self._normal(5, heads.num_query + sum(counts), size), self._normal(5, size).float()
        keys, values = (self._normal(count, num_slots, size) for count in counts)
        norm_weights = self._normal(2 if heads.num_kv else 1, size).float() if has_qk_norm else None
        yield qkv, cos_sin, keys, values, step, norm_weights, _EPSILON, norms_values

    def gate(self, size: int) -> Iterator[Arguments]:
        yield self._normal(3, 2 * size), 1.5, 0.1, 1.25, 0.5

    def matmul(self, num_inputs: int, *kinds: tuple[Sequence[int], torch.dtype] | None) -> Iterator[Arguments]:
        """`kinds` has the shape and type of the weight, and of the scales and the offsets if there are any."""
        described: list[Any] = [kind or ((), None) for kind in (*kinds, None, None)[:3]]
        (shape, dtype), *others = described
        has_nibbles, unit = shape[2] < num_inputs, num_inputs**-0.5
        if dtype.is_floating_point:
            weight = self._normal(*shape).mul_(unit)
        else:
            weight = self._bytes(*shape).view(dtype)
            weight = weight & 0xF7 if dtype == torch.uint8 and not has_nibbles else weight  # FP8 has a NaN.
        scales, offsets = (
            own_type
            and (self._bytes(*own) % 16 if own_type == torch.uint8 else (self._normal(*own) * unit / size).to(own_type))
            for (own, own_type), size in zip(others, (6 if has_nibbles else 70, 1), strict=True)
        )
        experts = torch.tensor([shape[0] - 1, 0, shape[0]], device=self._device) if shape[0] > 1 else None
        counts = (3, 70) if experts is None else (3 * 16, 3 * 64)[: 1 + takes_large_tiles(self._device)]
        yield from ((self._normal(count, num_inputs), weight, scales, offsets, experts) for count in counts)

    def convolve(
        self, num_channels: int, width: int, has_bias: bool = False, applies_silu: bool = True
    ) -> Iterator[Arguments]:
        step, weight = self._recurrent_step(), self._normal(num_channels, width).float()
        inputs = self._normal(len(step.slots), num_channels + 16)[:, :num_channels]
        bias = self._normal(num_channels).float() if has_bias else None
        yield inputs, weight, bias, self._normal(_NUM_STATES, width, num_channels).float(), step, applies_silu

    def delta_rule(self, num_key_heads: int, num_heads: int, key_size: int, value_size: int) -> Iterator[Arguments]:
        step, states = self._recurrent_step(), self._normal(_NUM_STATES, num_heads, key_size, value_size).float()
        qkv = self._normal(len(step.slots), 2 * num_key_heads * key_size + num_heads * value_size)
        yield qkv, self._normal(len(qkv), 2 * num_heads), self._normal(2 * num_heads).float() - 1, states, step

    def selective_scan(self, num_groups: int, num_heads: int, state_size: int, head_size: int) -> Iterator[Arguments]:
        step, states = self._recurrent_step(), self._normal(_NUM_STATES, num_heads, state_size, head_size).float()
        convolved = self._normal(len(step.slots), num_heads * head_size + 2 * num_groups * state_size)
        z_dt = self._normal(len(convolved), 16 + num_heads * (head_size + 1))[:, 16:]
        yield convolved, z_dt, self._normal(3 * num_heads).float() - 1, states, step, 0.1, 0.9

    def gated_norm(self, num_heads: int, size: int) -> Iterator[Arguments]:
        gate = self._normal(3, num_heads * size + 16)[:, 16:]
        yield self._normal(3, num_heads, size).float(), gate, self._normal(size).float(), _EPSILON

    def perturb(self, size: int) -> Iterator[Arguments]:
        seeds = torch.tensor([0, self._random.getrandbits(63), -self._random.getrandbits(63)], device=self._device)
        yield self._normal(3, size).float().abs(), seeds, torch.tensor([1, 70, 99_999], device=self._device)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._noise, device=self._device, dtype=self._dtype)

    def _bytes(self, *shape: int) -> Tensor:
        return torch.randint(256, shape, generator=self._noise, device=self._device, dtype=torch.uint8)

    def _step(self, spans: Spans, num_padding: int = 0) -> tuple[GpuStep, int]:
        """A step over shuffled blocks, and the number of KV cache slots that it needs."""
        counts = [-(-(start + length) // BLOCK_SIZE) for start, length in spans]
        free = self._random.sample(range(sum(counts) + 1), sum(counts))
        batch = [
            Chunk([0] * length, start, [free.pop() for _ in range(count)], 1)
            for (start, length), count in zip(spans, counts, strict=True)
        ]
        return GpuStep(batch, self._device, num_padding=num_padding), (sum(counts) + 1) * BLOCK_SIZE

    def _recurrent_step(self) -> GpuStep:
        """A prefill that saves a snapshot, a chunk that resumes from one, a chunk with a draft token, and padding."""
        batch = [
            Chunk([0] * 3, 0, [0], 1, saved_states=[(2, 5), (3, 0)]),
            Chunk([0], 6, [0], 1, state_id=1, saved_states=[(7, 2)]),
            Chunk([0] * 2, 9, [0], 1, state_id=3, saved_states=[(10, 3), (11, 4)]),
        ]
        return GpuStep(batch, self._device, num_padding=1)

    @staticmethod
    def _written(store: Tensor, step: GpuStep) -> Tensor:
        """Fills the slots that the step must not read with NaN, since a real cache may hold anything there."""
        slots = torch.cat([read for read, _ in step.views(None)])
        return torch.full_like(store, torch.nan).index_copy_(1, slots, store[:, slots])
