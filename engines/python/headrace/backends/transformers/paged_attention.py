"""Attention over our paged cache, as a function that `transformers` models call in place of their own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from headrace.backends.transformers.layers import refuse_unusual_attention
from headrace.contracts.runner import Chunk

NAME = "headrace_paged"
BLOCK_SIZE = 16


class PagedCache:
    """Keys and values as [1, kv head, slot, dimension], for each attention call that a forward pass makes."""

    def __init__(self, num_blocks: int, dtype: torch.dtype) -> None:
        self._num_slots = num_blocks * BLOCK_SIZE
        self._dtype = dtype
        self.layers: list[tuple[Tensor, ...]] = []
        self.has_window = False  # Whether the model has named one for any layer.

    def layer(self, number: int, *like: Tensor) -> tuple[Tensor, ...]:
        if number == len(self.layers):  # Left unwritten, the pages take no memory.
            shapes = ((1, each.shape[1], self._num_slots, each.shape[3]) for each in like)
            self.layers.append(tuple(like[0].new_empty(shape, dtype=self._dtype) for shape in shapes))
        return self.layers[number]


class PagedStep:
    """One forward pass over a flat batch. The model hands it to `_attend` as a keyword argument.

    For a small model each PyTorch call costs more than its arithmetic, so what layers share is worked out once.
    """

    def __init__(self, batch: Sequence[Chunk], cache: PagedCache) -> None:
        self._batch = batch
        self._cache = cache
        self._num_calls = 0
        self._lengths = [len(chunk.token_ids) for chunk in batch]
        self._views: dict[tuple[int | None, torch.device], tuple[Tensor, list[tuple[Tensor, Tensor | None]]]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        """All three, and the result, are [1, head, token, dimension]."""
        stores = self._cache.layer(self._num_calls, key, value)
        self._num_calls += 1
        self._cache.has_window |= bool(window)
        if (window, query.device) not in self._views:
            self._views[window, query.device] = self._view(window, query.device)
        new_slots, views = self._views[window, query.device]
        for store, new in zip(stores, (key, value), strict=True):
            if new.dtype != store.dtype:
                new = new.clamp(-(limit := torch.finfo(store.dtype).max), limit).to(store.dtype)
            store.index_copy_(2, new_slots, new)
        results = []
        for own, (slots, visible) in zip(query.split_with_sizes(self._lengths, 2), views, strict=True):
            keys, values = (store.index_select(2, slots).to(query.dtype) for store in stores)
            # One token's query heads are rows against their key head, so that no key has to be repeated.
            rows = own.reshape(1, keys.shape[1], -1, own.shape[3]) if visible is None else own
            result = scaled_dot_product_attention(
                rows, keys, values, visible, scale=scale, enable_gqa=visible is not None
            )
            results.append(result.reshape(*own.shape[:3], -1))
        return torch.cat(results, 2) if results[1:] else results[0]

    def _view(self, window: int | None, device: torch.device) -> tuple[Tensor, list[tuple[Tensor, Tensor | None]]]:
        """The slots to write. Then for each chunk the slots to read, with their mask if it has several tokens."""
        new_slots, views = [], []
        for chunk in self._batch:
            blocks = torch.tensor(chunk.block_ids, device=device)
            slots = (blocks[:, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE, device=device)).flatten()[: chunk.end]
            first, visible = max(0, chunk.start + 1 - window) if window else 0, None
            if len(chunk.token_ids) > 1:
                seen = torch.arange(first, chunk.end, device=device)
                distance = seen[chunk.start - first :, None] - seen
                visible = (distance >= 0) & (distance < (window or chunk.end))
            new_slots.append(slots[chunk.start :])
            views.append((slots[first:], visible))
        return torch.cat(new_slots), views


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
    refuse_unusual_attention(mask, options)
    result = paged_step.attend(query, key, value, options.get("scaling"), options.get("sliding_window"))
    return result.transpose(1, 2).contiguous(), None


AttentionInterface.register(NAME, _attend)
