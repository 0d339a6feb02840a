"""Runs the sequences that start together (a cohort) as one padded batch, with the model's own KV cache."""

import inspect
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from headrace.backends.transformers.adapters import Adapted
from headrace.contracts.runner import Capabilities, Chunk, Logits
from headrace.contracts.tokenizer import Tokenizer


class CohortRunner(Adapted):
    """For encoder-decoders, and for models that a user has loaded. It needs nothing of a model but its `forward`."""

    def __init__(
        self, model: Any, tokenizer: Tokenizer, vocab_size: int, max_len: int, num_slots: int, device: Any
    ) -> None:
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size
        self.capabilities = Capabilities(
            max_model_len=max_len,
            max_sequences=num_slots,
            max_step_tokens=num_slots * max_len,
            num_blocks=num_slots,
            block_size=max_len,
            shares_blocks=False,
            chunks_prefill=False,
            scores_prompts=False,
            decoder_prompt=_decoder_prompt(model),
        )
        super().__init__(model)
        self._device = device
        self._places: dict[int, tuple[_Cohort, int]] = {}  # The cohort and row of each slot.

    @torch.inference_mode()
    def run(self, batch: Sequence[Chunk]) -> Iterator[Logits]:
        newcomers: dict[Hashable, list[Chunk]] = defaultdict(list)
        next_tokens: dict[_Cohort, dict[int, int]] = defaultdict(dict)
        for chunk in batch:
            if chunk.start:
                cohort, row = self._places[chunk.block_ids[0]]
                next_tokens[cohort][row] = chunk.token_ids[0]
            else:  # An encoder-decoder's decoder takes no padding, so sequences are grouped by decoder length.
                newcomers[chunk.end if chunk.source else 0, chunk.adapter].append(chunk)
        logits = {}
        for cohort, tokens in next_tokens.items():
            with self._adapting([cohort.first]):
                logits[cohort] = cohort.extend(tokens)
        for chunks in newcomers.values():
            with self._adapting(chunks[:1]):
                cohort = _Cohort(self._model, chunks, self._device)
                logits[cohort] = cohort.forward()
            self._places |= {chunk.block_ids[0]: (cohort, row) for row, chunk in enumerate(chunks)}
        self._places = {chunk.block_ids[0]: self._places[chunk.block_ids[0]] for chunk in batch}  # Frees ended cohorts.
        for cohort, row in self._places.values():
            yield logits[cohort][row : row + 1, : self.vocab_size].float().cpu().numpy()


class _Cohort:
    """One padded batch. A finished row stays in it, masked, because not every cache class can drop a row."""

    def __init__(self, model: Any, chunks: Sequence[Chunk], device: Any) -> None:
        self._model = model
        self.first = chunks[0]
        self._ids, self._mask = _padded([chunk.token_ids for chunk in chunks], device, "left")
        self._cache: dict[str, Any] = {}
        self._encoded: dict[str, Any] = {}
        self._keeps_cache = hasattr(model, "reset_generation")  # As models compiled for Neuron do.
        self._parameters = inspect.signature(unwrapped(model).forward).parameters
        if self._keeps_cache:
            model.reset_generation()
        elif chunks[0].source:
            ids, mask = _padded([chunk.source for chunk in chunks], device, "right")
            encoded = unwrapped(model).get_encoder()(input_ids=ids, attention_mask=mask)
            self._encoded = {"encoder_outputs": encoded, "attention_mask": mask}

    def extend(self, tokens: dict[int, int]) -> Tensor:
        rows = range(len(self._ids))
        self._ids = torch.cat([self._ids, self._ids.new_tensor([[tokens.get(row, 0)] for row in rows])], 1)
        self._mask = torch.cat([self._mask, self._mask.new_tensor([[row in tokens] for row in rows])], 1)
        return self.forward()

    def forward(self) -> Tensor:
        """Each row's last logits."""
        output = self._model(**self._arguments())
        if not self._keeps_cache:
            names = ("cache", "past_key_values")  # Older `transformers` and remote code use `past_key_values`.
            self._cache = next(({name: output[name]} for name in names if name in output), {})
        logits: Tensor = output.logits if hasattr(output, "logits") else output[0]
        return logits[:, -1]

    def _arguments(self) -> dict[str, Any]:
        if self._keeps_cache:
            return dict(self._model.prepare_inputs_for_generation(self._ids, attention_mask=self._mask))
        new = slice(-1 if self._cache else 0, None)
        shared = {"use_cache": True, "return_dict": True, **self._cache}
        if self._encoded:
            return {"decoder_input_ids": self._ids[:, new], **self._encoded, **shared}
        optional = {"position_ids": (self._mask.cumsum(1) - 1).clamp(min=0)[:, new], "logits_to_keep": 1}
        accepted = {name: value for name, value in optional.items() if name in self._parameters}
        return {"input_ids": self._ids[:, new], "attention_mask": self._mask, **accepted, **shared}


def _padded(rows: Sequence[Sequence[int]], device: Any, side: str) -> tuple[Tensor, Tensor]:
    """The ids, and the mask that tells them from padding."""
    width = max(map(len, rows))
    padded = [
        [-1] * (width - len(row)) + [*row] if side == "left" else [*row] + [-1] * (width - len(row)) for row in rows
    ]
    ids = torch.tensor(padded, device=device)
    return ids.clamp(min=0), (ids >= 0).long()


def unwrapped(model: Any) -> Any:
    """DeepSpeed's engine and PEFT's models hide the arguments that the model takes."""
    model = getattr(model, "module", model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _decoder_prompt(model: Any) -> tuple[int, ...]:
    model = unwrapped(model)
    if not getattr(model.config, "is_encoder_decoder", False):
        return ()
    config = getattr(model, "generation_config", None) or model.config
    first = (config.decoder_start_token_id, config.forced_bos_token_id)
    return tuple(token_id for token_id in first if token_id is not None) or (config.bos_token_id,)
