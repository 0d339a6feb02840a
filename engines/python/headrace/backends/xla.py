"""Runs a `transformers` model on PyTorch/XLA, in a few fixed shapes that are all compiled at the start."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch_xla
from torch import Tensor
from torch_xla.debug import metrics
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

from headrace.backends import sizing
from headrace.backends.transformers.layers import can_replace_attention, has_window, refuse_unusual_attention
from headrace.backends.transformers.pretrained import load_pretrained
from headrace.checkpoints.pretrained_tokenizer import load_tokenizer
from headrace.contracts.errors import ConfigError
from headrace.contracts.plan import LoadPlan
from headrace.contracts.runner import Capabilities, Chunk, Logits, Runner, bounded_batches
from headrace.contracts.settings import Settings
from headrace.contracts.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_ATTENTION = "headrace_fixed"
_BUCKETS = (16, 64, 128, 256)  # A prefill chunk is padded to one of these lengths.
_PROMPT_LOGITS = 16
_COMPILATIONS = "UncachedCompile"


def load(plan: LoadPlan, settings: Settings) -> Runner:
    config = AutoConfig.from_pretrained(plan.weights, trust_remote_code=settings["option.trust_remote_code"])
    capabilities = sizing.fixed_capabilities(config.get_text_config(), settings)
    if capabilities.max_sequences > _BUCKETS[-1]:
        raise settings.error("option.max_rolling_batch_size", f"the xla backend takes at most {_BUCKETS[-1]}")
    tokenizer = load_tokenizer(plan.weights, config.get_text_config(), settings)
    model = load_pretrained(
        AutoModelForCausalLM, plan.weights, settings, replace(plan.share, device="xla"), device_map="cpu"
    )
    if not can_replace_attention(model):
        raise ConfigError(f"{plan.weights}: the xla backend cannot replace the attention of {config.model_type}")
    model.set_attn_implementation(_ATTENTION)
    try:
        return XlaRunner(model.to(torch_xla.device()), tokenizer, replace(capabilities, max_step_tokens=_BUCKETS[-1]))
    except NotImplementedError as obstacle:
        raise ConfigError(f"{plan.weights}: the xla backend cannot run this model: {obstacle}") from obstacle


class XlaRunner:
    """Prefill chunks run one at a time. A decode step runs one row, or else a row for every slot."""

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
                (logits,) = self._forward([part], next(size for size in _BUCKETS if size >= len(part.token_ids)))
                yield logits[len(logits) - part.num_logits :]

    @torch.no_grad()
    def _forward(self, rows: Sequence[Chunk], length: int) -> Logits:
        """The [row, token, vocabulary] logits of each row's last tokens. Inputs are tensors, so nothing recompiles."""
        spare = self.capabilities.max_model_len  # The cache's extra position, which takes the padding's keys.
        token_ids = torch.tensor([[*row.token_ids, *[0] * (length - len(row.token_ids))] for row in rows])
        places = torch.tensor([[*range(row.start, row.end), *[spare] * (length - len(row.token_ids))] for row in rows])
        last = max(1, len(rows[0].token_ids))
        kept = torch.arange(last - min(length, _PROMPT_LOGITS), last).clamp(min=0)
        tensors = (token_ids, places, torch.tensor([row.block_ids[0] for row in rows]), kept)
        token_ids, places, slots, kept = (tensor.to(self._model.device) for tensor in tensors)
        step = _Step(self._caches, (self.capabilities.max_sequences, spare + 1), slots, places)
        output = self._model(
            input_ids=token_ids, position_ids=step.positions, logits_to_keep=kept, use_cache=False, fixed_step=step
        )
        if has_window(self._model) and not any(step.masks):
            raise NotImplementedError("it applies its sliding window through a mask")
        logits = output.logits.float()
        del output, step, token_ids, places, slots, kept  # Tensors alive at the sync become outputs of the graph.
        torch_xla.sync()
        if self._num_compilations not in (None, count := metrics.counter_value(_COMPILATIONS)):
            log.warning("A step was compiled after the warm-up")
            self._num_compilations = count
        result: Logits = logits.cpu().numpy()
        return result


class _Step:
    """One forward pass. Python traces every operation in every step, so what layers share is worked out once."""

    def __init__(self, caches: list[Tensor], size: tuple[int, int], slots: Tensor, places: Tensor) -> None:
        """`caches` are [slot, head, position, dimension]: keys and values for each layer in turn."""
        self.positions = places % (size[1] - 1)
        self.masks: dict[int | None, Tensor] = {}  # By window.
        self._caches = caches
        self._size = size
        self._slots = slots
        self._num_stored = 0
        self._every = torch.arange(size[1], device=slots.device)
        owners = slots[:, None] == torch.arange(size[0], device=slots.device)  # [row, slot]
        written = owners[:, None, :, None] & (places[:, :, None, None] == self._every)  # [row, token, slot, position]
        self._is_written = written.any(1).any(0)[:, None, :, None]
        self._sources = written.any(2).any(0).long().argmax(0)  # For each position, the prompt's token that goes there.

    def store(self, new: Tensor) -> Tensor:
        """Caches new keys or values, and returns each row's whole slot. Both are [row, head, position, dimension]."""
        number, self._num_stored = self._num_stored, self._num_stored + 1
        if number == len(self._caches):
            self._caches.append(new.new_zeros(self._size[0], new.shape[1], self._size[1], new.shape[3]))
        spread = new if new.shape[2] == 1 else new.index_select(2, self._sources)
        # `where` over the whole cache compiles to one pass, whereas a scatter becomes a loop.
        cache = self._caches[number] = torch.where(self._is_written, spread, self._caches[number])
        return cache if len(self._slots) == len(cache) else cache.index_select(0, self._slots)

    def mask(self, window: int | None, num_repeats: int) -> Tensor:
        """The additive mask for scores of [row, KV head, query head and token, position]."""
        if window not in self.masks:
            distance = self.positions.repeat(1, num_repeats)[:, None, :, None] - self._every
            self.masks[window] = torch.where((distance < 0) | (distance >= (window or self._size[1])), -1e30, 0.0)
        return self.masks[window]


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, *, fixed_step: _Step, **options: Any
) -> tuple[Tensor, None]:
    refuse_unusual_attention(mask, options)
    keys, values = fixed_step.store(key), fixed_step.store(value)
    rows = query.reshape(*keys.shape[:2], -1, query.shape[3])  # Grouped by KV head, so that no key is repeated.
    scores = (rows @ keys.transpose(2, 3)).float() * (options.get("scaling") or query.shape[3] ** -0.5)
    weights = (scores + fixed_step.mask(options.get("sliding_window"), query.shape[1] // keys.shape[1])).softmax(-1)
    return (weights.to(values.dtype) @ values).reshape(*query.shape[:3], -1).transpose(1, 2), None


AttentionInterface.register(_ATTENTION, _attend)
