"""Attention over our paged cache, as a function that `transformers` models call in place of their own."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from headrace.backends.transformers.layers import refuse_unusual_attention
from headrace.contracts.runner import Chunk
from headrace.kernels.gpu import plain, uses_triton
from headrace.kernels.gpu.checks import verified
from headrace.kernels.gpu.step import BLOCK_SIZE, GpuStep
from headrace.kernels.gpu.trials import Heads, Trials

NAME = "headrace_paged"


class PagedCache:
    """Keys and values as [kv head, slot, dimension], for each attention call that a forward pass makes."""

    def __init__(self, num_blocks: int, dtype: torch.dtype) -> None:
        self._num_slots = num_blocks * BLOCK_SIZE
        self._dtype = dtype
        self.layers: list[tuple[Tensor, ...]] = []
        self.has_window = False  # Whether any layer has passed a sliding window.

    def layer(self, number: int, *like: Tensor) -> tuple[Tensor, ...]:
        if number == len(self.layers):  # On a CPU, pages take no memory until they are written.
            shapes = ((len(tensor), self._num_slots, tensor.shape[2]) for tensor in like)
            self.layers.append(tuple(like[0].new_empty(shape, dtype=self._dtype) for shape in shapes))
        return self.layers[number]


class PagedStep:
    """One forward pass over a flat batch. The model hands it to `_attend` as a keyword argument."""

    def __init__(self, batch: Sequence[Chunk], cache: PagedCache) -> None:
        self._batch = batch
        self._cache = cache
        self._num_calls = 0
        self._steps: dict[torch.device, GpuStep] = {}

    def on(self, device: torch.device) -> GpuStep:
        if device not in self._steps:
            self._steps[device] = GpuStep(self._batch, device)
        return self._steps[device]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        """`query`, `key` and `value` are [head, row, dimension]. The result is [row, head, dimension]."""
        keys, values = self._cache.layer(self._num_calls, key, value)
        step, window, cap = self.on(query.device), options.get("sliding_window"), options.get("softcap")
        self._num_calls += 1
        self._cache.has_window |= bool(window)
        for store, new in ((keys, key), (values, value)):
            if new.dtype != store.dtype:
                new = new.clamp(-(limit := torch.finfo(store.dtype).max), limit).to(store.dtype)
            store.index_copy_(1, step.slots, new)
        heads = Heads(len(query), len(key), key.shape[2], value.shape[2])
        kernel = _kernel(query.device, query.dtype, keys.dtype, heads, cap)
        scale = options.get("scaling") or heads.key_size**-0.5
        return kernel(query.transpose(0, 1), keys, values, step.windowed if window else step, scale, window, cap)


@cache
def _kernel(
    device: torch.device, dtype: torch.dtype, cache_dtype: torch.dtype, heads: Heads, cap: float | None
) -> Callable[..., Tensor]:
    """Accelerate leaves some layers of a GPU's model on the CPU, so each call's own device decides."""
    if not uses_triton(device.type):
        return plain.attend
    return verified("attend", Trials(device, dtype).attend(heads, cache_dtype, cap))


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *,
    paged_step: PagedStep,
    **options: Any,
) -> tuple[Tensor, None]:
    refuse_unusual_attention(mask, options | {"softcap": None})
    return paged_step.attend(query[0], key[0], value[0], options)[None], None


AttentionInterface.register(NAME, _attend)
