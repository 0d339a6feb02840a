"""Runs a `transformers` model on one flat batch, with our paged attention in place of its own."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from headrace.backends.transformers.adapters import Adapted
from headrace.backends.transformers.given import giving
from headrace.backends.transformers.layers import can_replace_attention, has_window, input_device
from headrace.backends.transformers.paged_attention import NAME, PagedCache, PagedStep
from headrace.contracts.runner import MAX_LOGIT_ROWS, Capabilities, Chunk, bounded_batches
from headrace.contracts.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class PagedRunner(Adapted):
    def __init__(self, model: Any, tokenizer: Tokenizer, capabilities: Capabilities, cache_dtype: torch.dtype) -> None:
        self.tokenizer = tokenizer
        self.capabilities = capabilities
        self.vocab_size: int = model.config.get_text_config().vocab_size
        super().__init__(model)
        self._cache = PagedCache(capabilities.num_blocks, cache_dtype)
        self._max_logit_rows = max(MAX_LOGIT_ROWS, capabilities.max_sequences if capabilities.logits_device else 0)

    def run(self, batch: Sequence[Chunk]) -> Iterator[Any]:
        # The LM head stays inside the model, which may scale or softcap it, so the batch is split to bound the logits.
        for part in bounded_batches(batch, self._max_logit_rows):
            with self._adapting(part), giving(self._model, part):
                logits = _forward(self._model, part, self._cache)
            if len(logits):
                yield logits.to(device) if (device := self.capabilities.logits_device) else logits.float().cpu().numpy()


def measure_token_bytes(model: Any, cache_dtype: torch.dtype) -> Counter[torch.device] | None:
    """Switches the model to paged attention, and returns a token's bytes on each device. None if it cannot be paged."""
    own_attention = model.config._attn_implementation
    if not can_replace_attention(model):
        return None
    with torch.inference_mode():
        expected = model(input_ids=torch.tensor([[1, 2, 3, 4]], device=input_device(model))).logits[0, -1].float()
    model.set_attn_implementation(NAME)
    cache = PagedCache(2, cache_dtype)
    try:
        _forward(model, [Chunk([1, 2, 3], 0, [1], 0)], cache)
        resumed = _forward(model, [Chunk([5, 6], 0, [0], 0), Chunk([4], 3, [1], 1)], cache).float()
        if not cache.layers or (expected - resumed).std() > 0.1 * expected.std():
            raise NotImplementedError("its results change")
        if has_window(model) and not cache.has_window:
            raise NotImplementedError("it applies its sliding window through a mask")
    except (NotImplementedError, TypeError) as obstacle:
        log.info("Paged attention does not fit this model: %s", obstacle)
        model.set_attn_implementation(own_attention)
        return None
    sizes = (Counter({store.device: store[:, 0].nbytes}) for layer in cache.layers for store in layer)
    return sum(sizes, Counter())


@torch.inference_mode()
def _forward(model: Any, batch: Sequence[Chunk], cache: PagedCache) -> Any:
    paged_step = PagedStep(batch, cache)
    step = paged_step.on(torch.device(input_device(model)))
    is_spread = len(getattr(model, "hf_device_map", ())) > 1  # Then the LM head may lie on another device.
    wanted = step.wanted_rows.cpu() if is_spread else step.wanted_rows
    positions = step.rope_positions.T[:, None] if any(chunk.rope_positions for chunk in batch) else step.positions[None]
    inputs = {"input_ids": step.token_ids[None], "position_ids": positions}
    return model(**inputs, logits_to_keep=wanted, use_cache=False, paged_step=paged_step).logits[0]
