"""Attention over our paged cache, as a function that `transformers` models call in place of their own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from headrace.contracts.runner import Chunk

NAME = "headrace_paged"
BLOCK_SIZE = 16


class PagedCache:
    """Keys and values as [slot, kv head, dimension], for each attention call that a forward pass makes."""

    def __init__(self, num_blocks: int, dtype: torch.dtype) -> None:
        self._num_slots = num_blocks * BLOCK_SIZE
        self._dtype = dtype
        self.layers: list[tuple[Tensor, ...]] = []
        self.has_window = False  # Whether the model has named one for any layer.

    def layer(self, number: int, *like: Tensor) -> tuple[Tensor, ...]:
        if number == len(self.layers):  # Left unwritten, the pages take no memory.
            self.layers.append(
                tuple(each.new_empty(self._num_slots, *each.shape[1:], dtype=self._dtype) for each in like)
            )
        return self.layers[number]


class PagedStep:
    """One forward pass over a flat batch. The model hands it to `_attend` as a keyword argument."""

    def __init__(self, batch: Sequence[Chunk], cache: PagedCache) -> None:
        self._batch = batch
        self._cache = cache
        self._num_calls = 0
        within = torch.arange(BLOCK_SIZE)
        self._slots = [
            (torch.tensor(each.block_ids)[:, None] * BLOCK_SIZE + within).flatten()[: each.end] for each in batch
        ]
        self._new_slots = torch.cat([slots[chunk.start :] for chunk, slots in zip(batch, self._slots, strict=True)])

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        """All three, and the result, are [token, head, dimension]."""
        stores = self._cache.layer(self._num_calls, key, value)
        self._num_calls += 1
        self._cache.has_window |= bool(window)
        for store, new in zip(stores, (key, value), strict=True):
            limit = torch.finfo(store.dtype).max
            store[self._new_slots] = new.clamp(-limit, limit).to(store.dtype)
        results = []
        queries = torch.split(query, [len(chunk.token_ids) for chunk in self._batch])
        for chunk, slots, own in zip(self._batch, self._slots, queries, strict=True):
            first = max(0, chunk.start + 1 - window) if window else 0
            seen = torch.arange(first, chunk.end, device=query.device)
            distance = seen[chunk.start - first :, None] - seen
            visible = (distance >= 0) & (distance < (window or chunk.end))
            operands = (
                own,
                *(store.index_select(0, slots[first:].to(store.device)).to(query.dtype) for store in stores),
            )
            q, k, v = (each.transpose(0, 1)[None] for each in operands)
            result = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
            results.append(result[0].transpose(0, 1))
        return torch.cat(results)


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
    if mask is not None or any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise NotImplementedError("its attention needs a mask, a cap, sinks or a bias of its own")
    q, k, v = (each[0].transpose(0, 1) for each in (query, key, value))
    return paged_step.attend(q, k, v, options.get("scaling"), options.get("sliding_window"))[None], None


AttentionInterface.register(NAME, _attend)
