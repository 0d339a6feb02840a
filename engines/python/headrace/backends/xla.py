"""Runs a `transformers` model on PyTorch/XLA, in a few fixed shapes that are all compiled at the start."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch_xla
from torch import Tensor
from torch_xla.debug import metrics
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

from headrace.backends import sizing
from headrace.backends.pretrained_tokenizer import load_tokenizer
from headrace.backends.transformers.layers import can_replace_attention, has_window, refuse_unusual_attention
from headrace.backends.transformers.pretrained import load_pretrained
from headrace.contracts.errors import ConfigError
from headrace.contracts.plan import LoadPlan
from headrace.contracts.runner import Capabilities, Chunk, Logits, Runner, bounded_batches
from headrace.contracts.settings import Settings
from headrace.contracts.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_ATTENTION = "headrace_fixed"
_BUCKETS = (16, 64, 256)  # A piece of a prompt is padded to one of these.
_PROMPT_LOGITS = 16
_COMPILATIONS = "UncachedCompile"


def load(plan: LoadPlan, settings: Settings) -> Runner:
    config = AutoConfig.from_pretrained(plan.weights, trust_remote_code=settings["option.trust_remote_code"])
    capabilities = sizing.fixed_capabilities(config.get_text_config(), settings)
    if capabilities.max_sequences > _BUCKETS[-1]:
        raise settings.error("option.max_rolling_batch_size", f"the xla backend takes at most {_BUCKETS[-1]}")
    tokenizer = load_tokenizer(plan.weights, config.get_text_config(), settings)
    model = load_pretrained(AutoModelForCausalLM, plan.weights, settings, replace(plan.share, device="cpu"))
    if not can_replace_attention(model):
        raise ConfigError(f"{plan.weights}: the xla backend cannot replace the attention of {config.model_type}")
    model.set_attn_implementation(_ATTENTION)
    try:
        return XlaRunner(model.to(torch_xla.device()), tokenizer, replace(capabilities, max_step_tokens=_BUCKETS[-1]))
    except NotImplementedError as obstacle:
        raise ConfigError(f"{plan.weights}: the xla backend cannot run this model: {obstacle}") from obstacle


class XlaRunner:
    """A prompt's pieces run one at a time. Decoding runs one row, or else a row for every slot."""

    def __init__(self, model: Any, tokenizer: Tokenizer, capabilities: Capabilities) -> None:
        self.tokenizer = tokenizer
        self.vocab_size: int = model.config.get_text_config().vocab_size
        self.capabilities = capabilities
        self._model = model
        self._caches: list[Tensor] = []
        self._num_compilations: int | None = None
        log.info("Compiling for %d slots of %d tokens", capabilities.max_sequences, capabilities.max_model_len)
        for length in (1, 1, *_BUCKETS):  # The first call also makes the caches, so its graph is not the usual one.
            self._forward([Chunk([0] * min(length, capabilities.max_model_len), 0, [0], 1)], length)
        self._forward([Chunk([], 0, [slot], 0) for slot in range(capabilities.max_sequences)], 1)
        self._num_compilations = metrics.counter_value(_COMPILATIONS)
        log.info("%d graphs are compiled", self._num_compilations)

    def run(self, batch: Sequence[Chunk]) -> Iterator[Logits]:
        decoding = {chunk.block_ids[0]: chunk for chunk in batch if len(chunk.token_ids) == 1}
        slots = range(self.capabilities.max_sequences) if len(decoding) > 1 else decoding
        rows = [decoding.get(slot, Chunk([], 0, [slot], 0)) for slot in slots]
        decoded = dict(zip(slots, self._forward(rows, 1), strict=True)) if rows else {}
        for chunk in batch:
            if len(chunk.token_ids) == 1:
                yield decoded[chunk.block_ids[0]][: chunk.num_logits]
                continue
            for (part,) in bounded_batches([chunk], _PROMPT_LOGITS):
                (logits,) = self._forward([part], next(each for each in _BUCKETS if each >= len(part.token_ids)))
                yield logits[len(logits) - part.num_logits :]

    @torch.no_grad()
    def _forward(self, rows: Sequence[Chunk], length: int) -> Logits:
        """[row, token, vocabulary], of each row's last tokens. Every value goes in as a tensor, never as a constant."""
        spare = self.capabilities.max_model_len  # The cache's extra position, which takes the padding's keys.
        token_ids = torch.tensor([[*row.token_ids, *[0] * (length - len(row.token_ids))] for row in rows])
        places = torch.tensor([[*range(row.start, row.end), *[spare] * (length - len(row.token_ids))] for row in rows])
        last = max(1, len(rows[0].token_ids))
        kept = torch.arange(last - min(length, _PROMPT_LOGITS), last).clamp(min=0)
        tensors = (token_ids, places, places % spare, torch.tensor([row.block_ids[0] for row in rows]), kept)
        token_ids, places, positions, slots, kept = (each.to(self._model.device) for each in tensors)
        step = _Step(self._caches, (self.capabilities.max_sequences, spare + 1), slots, places, positions)
        output = self._model(
            input_ids=token_ids, position_ids=positions, logits_to_keep=kept, use_cache=False, fixed_step=step
        )
        if has_window(self._model) and not step.has_window:
            raise NotImplementedError("it applies its sliding window through a mask")
        logits = output.logits.float()
        del output, step, token_ids, places, positions, slots, kept  # What is alive at the sync is part of the graph.
        torch_xla.sync()
        if self._num_compilations not in (None, count := metrics.counter_value(_COMPILATIONS)):
            log.warning("A step was compiled after the warm-up")
            self._num_compilations = count
        result: Logits = logits.cpu().numpy()
        return result


@dataclass
class _Step:
    """One forward pass. The caches are [slot, position, head, dimension]: keys and values for each layer in turn."""

    caches: list[Tensor]
    size: tuple[int, int]
    slots: Tensor
    places: Tensor
    positions: Tensor
    num_stored: int = 0
    has_window: bool = False

    def store(self, new: Tensor) -> Tensor:
        """Takes and gives [row, head, position, dimension]: the new tokens', then all of each row's slot."""
        if self.num_stored == len(self.caches):
            self.caches.append(new.new_zeros(*self.size, new.shape[1], new.shape[3]))
        cache = self.caches[self.num_stored].index_put_((self.slots[:, None], self.places), new.transpose(1, 2))
        self.num_stored += 1
        return (cache if len(self.slots) == len(cache) else cache.index_select(0, self.slots)).transpose(1, 2)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, *, fixed_step: _Step, **options: Any
) -> tuple[Tensor, None]:
    refuse_unusual_attention(mask, options)
    fixed_step.has_window |= bool(options.get("sliding_window"))
    keys, values = fixed_step.store(key), fixed_step.store(value)
    distance = fixed_step.positions[:, None, None, :, None] - torch.arange(keys.shape[2], device=query.device)
    hidden = (distance < 0) | (distance >= (options.get("sliding_window") or keys.shape[2]))
    grouped = torch.unflatten(query, 1, (keys.shape[1], -1))  # [row, key head, query head, token, dimension]
    scores = torch.einsum("rkqtd,rkpd->rkqtp", grouped, keys) * (options.get("scaling") or query.shape[-1] ** -0.5)
    weights = scores.float().masked_fill(hidden, -torch.inf).softmax(-1).to(values.dtype)
    return torch.einsum("rkqtp,rkpd->rtkqd", weights, values).flatten(2, 3), None


AttentionInterface.register(_ATTENTION, _attend)
