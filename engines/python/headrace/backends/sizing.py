"""Fits the KV cache and the context length to the settings and the memory."""

import logging
from dataclasses import replace
from typing import Any

from headrace.contracts.errors import NoMemoryError
from headrace.contracts.plan import Share
from headrace.contracts.runner import Capabilities
from headrace.contracts.settings import Settings

log = logging.getLogger(__name__)

_CPU_STEP_TOKENS, _GPU_STEP_TOKENS = 256, 2048
_MIN_IDLE_BYTES = 384 << 20
_CONTEXT_IF_UNSTATED = 2048
_FIXED_LENGTH = 1024
_MOST_FOR_ONE_CONTEXT = 0.9  # Of the spare memory: a context that is asked for may pass the cache's usual share.
_LENGTH = "option.max_model_len"


def context_length(config: Any, settings: Settings) -> int:
    """The length that the user set, or else the one that the model's configuration states."""
    stated: Any = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    rope = getattr(config, "rope_parameters", None) or {}
    stretched = stated and rope.get("rope_type") in ("linear", "dynamic", "yarn")
    limit = int(stated * (rope.get("factor") or 1)) if stretched else stated
    if limit and (settings[_LENGTH] or 0) > limit:
        raise settings.error(_LENGTH, f"the model has only {limit} positions")
    return int(settings[_LENGTH] or stated or _CONTEXT_IF_UNSTATED)


def step_budget(settings: Settings, share: Share | None = None) -> int:
    """Never below the batch size, so that every running sequence can get its token."""
    usual = _GPU_STEP_TOKENS if share and share.device != "cpu" else _CPU_STEP_TOKENS
    return int(
        max(settings["option.max_rolling_batch_prefill_tokens"] or usual, settings["option.max_rolling_batch_size"])
    )


def slot_capabilities(settings: Settings, max_model_len: int) -> Capabilities:
    num_slots = settings["option.max_rolling_batch_size"]
    return Capabilities(max_model_len, num_slots, step_budget(settings), num_slots, max_model_len, shares_blocks=False)


def affordable_slots(share: Share, settings: Settings, max_model_len: int, token_bytes: int) -> Capabilities:
    """No more slots than could all be full."""
    room = paged_capabilities(share, settings, max_model_len, 1, token_bytes, weight_bytes=0)
    num_slots = min(room.max_sequences, room.num_blocks // room.max_model_len)
    if num_slots < room.max_sequences:
        log.info("%d requests run at a time. A lower %s would allow more", num_slots, _LENGTH)
    return replace(slot_capabilities(settings, room.max_model_len), max_sequences=num_slots, num_blocks=num_slots)


def fixed_capabilities(config: Any, settings: Settings) -> Capabilities:
    """With fixed shapes every step pays for all slots and all positions, so the defaults are small."""
    length = (
        context_length(config, settings) if settings[_LENGTH] else min(context_length(config, settings), _FIXED_LENGTH)
    )
    if "option.max_rolling_batch_size" not in settings.entries:
        settings = settings.with_value("option.max_rolling_batch_size", str(settings["option.batch_size"]))
    return slot_capabilities(settings, length)


def paged_capabilities(
    share: Share,
    settings: Settings,
    max_model_len: int,
    block_size: int,
    token_bytes: int,
    weight_bytes: int,
    most_tokens: int | None = None,
) -> Capabilities:
    """`token_bytes` is one token's keys and values. `most_tokens` bounds the size that is chosen if none is set."""
    spare_bytes = share.memory_bytes - weight_bytes
    max_sequences = settings["option.max_rolling_batch_size"]
    if wanted := settings["option.max_batch_total_tokens"]:
        if wanted * token_bytes > spare_bytes:
            problem = (
                f"that takes {wanted * token_bytes >> 20} MiB, and the weights leave {max(0, spare_bytes) >> 20} MiB"
            )
            raise settings.error("option.max_batch_total_tokens", problem)
        num_blocks = max_idle_blocks = -(-wanted // block_size)
    else:
        affordable = int(spare_bytes * share.cache_share) // (token_bytes * block_size)
        if settings[_LENGTH] and max_model_len * token_bytes <= spare_bytes * _MOST_FOR_ONE_CONTEXT:
            affordable = max(affordable, -(-max_model_len // block_size))
        num_blocks = min(affordable, max_sequences * -(-max_model_len // block_size))
        num_blocks = min(num_blocks, -(-most_tokens // block_size)) if most_tokens else num_blocks
        max_idle_blocks = max(_MIN_IDLE_BYTES, weight_bytes // 2) // (token_bytes * block_size)
    if num_blocks < 1:
        raise NoMemoryError("The weights leave no memory for a KV cache. Allow more, or set option.quantize=int8.")
    num_tokens = num_blocks * block_size
    if num_tokens < max_model_len:
        if settings[_LENGTH]:
            raise settings.error(
                _LENGTH, f"the KV cache holds only {num_tokens} tokens; see option.max_batch_total_tokens"
            )
        log.warning("The context is %d tokens, not %d: the KV cache holds no more", num_tokens, max_model_len)
    log.info("The KV cache holds %d tokens, and takes up to %d MiB", num_tokens, num_tokens * token_bytes >> 20)
    return Capabilities(
        max_model_len=min(max_model_len, num_tokens),
        max_sequences=max_sequences,
        max_step_tokens=step_budget(settings, share),
        num_blocks=num_blocks,
        block_size=block_size,
        shares_blocks=settings["option.enable_prefix_caching"],
        max_idle_blocks=max_idle_blocks,
    )
