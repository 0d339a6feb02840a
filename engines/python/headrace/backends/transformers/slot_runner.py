"""Runs a `transformers` model one sequence at a time, each with the model's own cache in a fixed slot."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from headrace.contracts.runner import MAX_LOGIT_ROWS, Capabilities, Chunk, Logits
from headrace.contracts.settings import Settings
from headrace.contracts.tokenizer import Tokenizer


class SlotRunner:
    def __init__(self, model: Any, tokenizer: Tokenizer, max_model_len: int, settings: Settings) -> None:
        num_slots = settings["option.max_rolling_batch_size"]
        self.tokenizer = tokenizer
        self.vocab_size: int = model.config.get_text_config().vocab_size
        self.capabilities = Capabilities(
            max_model_len=max_model_len,
            max_sequences=num_slots,
            max_step_tokens=max(settings["option.max_rolling_batch_prefill_tokens"], num_slots),
            num_blocks=num_slots,
            block_size=max_model_len,
            shares_blocks=False,
            splits_prompts=False,  # Recurrent layers continue by one token only.
        )
        self._model = model
        self._parameters = inspect.signature(model.forward).parameters
        self._cache_name = "cache" if "cache" in self._parameters else "past_key_values"  # Remote code has the second.
        self._caches: dict[int, Any] = {}

    def run(self, batch: Sequence[Chunk]) -> Iterator[Logits]:
        for chunk in batch:
            logits = self._forward(chunk)
            for first in range(len(logits) - chunk.num_logits, len(logits), MAX_LOGIT_ROWS):
                yield logits[first : first + MAX_LOGIT_ROWS].float().numpy()

    @torch.inference_mode()
    def _forward(self, chunk: Chunk) -> Any:
        (slot,) = chunk.block_ids
        arguments = {self._cache_name: self._caches[slot] if chunk.start else None}
        if "logits_to_keep" in self._parameters:
            arguments["logits_to_keep"] = max(1, chunk.num_logits)
        output = self._model(input_ids=torch.tensor([chunk.token_ids]), use_cache=True, **arguments)
        self._caches[slot] = output[self._cache_name]
        return output.logits[0]
