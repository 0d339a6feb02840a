"""Runs a `transformers` model one sequence at a time, each with the model's own cache in a fixed slot."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from headrace.backends.sizing import slot_capabilities
from headrace.backends.transformers.adapters import Adapted
from headrace.backends.transformers.given import giving
from headrace.backends.transformers.layers import has_plain_layers, input_device
from headrace.contracts.errors import ConfigError
from headrace.contracts.runner import MAX_LOGIT_ROWS, Chunk, Logits, bounded_batches
from headrace.contracts.settings import Settings
from headrace.contracts.tokenizer import Tokenizer

_CACHE_NAMES = ("cache", "cache_params", "state")  # What recurrent models call their `past_key_values`.


class SlotRunner(Adapted):
    def __init__(self, model: Any, tokenizer: Tokenizer, max_model_len: int, settings: Settings) -> None:
        self.tokenizer = tokenizer
        self.vocab_size: int = model.config.get_text_config().vocab_size
        self.capabilities = replace(slot_capabilities(settings, max_model_len), chunks_prefill=False)
        self._device = input_device(model)
        super().__init__(model)
        # Prompt logprobs split the prefill, to bound its logits. Only attention is sure to resume with several tokens.
        self._scoring_length = MAX_LOGIT_ROWS if has_plain_layers(model) else 1
        self._parameters = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._parameters), "past_key_values")
        self._caches: dict[int, Any] = {}
        self._forward(Chunk([0], 0, [0], 1), {})  # So that a model that cannot run stops the load.

    def run(self, batch: Sequence[Chunk]) -> Iterator[Logits]:
        going_on = (chunk.block_ids[0] for chunk in batch if chunk.start)
        caches = self._caches = {slot: self._caches[slot] for slot in going_on}
        for chunk in batch:
            for (part,) in bounded_batches([chunk], self._scoring_length):
                yield self._forward(part, caches)[-part.num_logits :].float().cpu().numpy()

    def free_caches(self) -> None:
        self._caches = {}

    @torch.inference_mode()
    def _forward(self, chunk: Chunk, caches: dict[int, Any]) -> Any:
        (slot,) = chunk.block_ids
        arguments = {self._cache_name: caches[slot] if chunk.start else None}
        if "logits_to_keep" in self._parameters:
            arguments["logits_to_keep"] = chunk.num_logits
        if chunk.rope_positions:
            arguments["position_ids"] = torch.tensor(chunk.rope_positions, device=self._device).T[:, None]
        if chunk.given and (chunk.last_seen or chunk.window_last_seen):  # The model makes its own masks from this.
            is_image = torch.isin(torch.arange(chunk.start, chunk.end), torch.tensor(chunk.given.positions))
            name = "token_type_ids" if "token_type_ids" in self._parameters else "mm_token_type_ids"
            arguments[name] = is_image[None].long().to(self._device)
        with self._adapting([chunk]), giving(self._model, [chunk]):
            output = self._model(
                input_ids=torch.tensor([chunk.token_ids], device=self._device), use_cache=True, **arguments
            )
        if self._cache_name not in output:
            raise ConfigError(f"{type(self._model).__name__} returns no cache, so it cannot generate step by step")
        caches[slot] = output[self._cache_name]
        return output.logits[0]
