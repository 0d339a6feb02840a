"""Fits the KV cache and the context length to the settings and the memory."""

import logging
import operator
import sys
from dataclasses import replace
from typing import Any

from headrace.backends.cache_groups import CacheGroups
from headrace.contracts.cache import CacheSize, Footprint, PoolSize
from headrace.contracts.errors import NoMemoryError
from headrace.contracts.plan import Share
from headrace.contracts.runner import Capabilities
from headrace.contracts.settings import Settings

log = logging.getLogger(__name__)

_CPU_STEP_TOKENS, _GPU_STEP_TOKENS = 256, 2048
_GPU_ENCODER_TOKENS = 16384
_STEP_TOKENS = "option.max_rolling_batch_prefill_tokens"
_MIN_IDLE_BYTES = 384 << 20
_CONTEXT_IF_UNSTATED = 2048
_FIXED_LENGTH = 1024
_MOST_FOR_ONE_CONTEXT = 0.9  # Of the spare memory: an explicit max_model_len may exceed the cache's usual share.
_LENGTH, _TOTAL_TOKENS = "option.max_model_len", "option.max_batch_total_tokens"


def context_length(config: Any, settings: Settings) -> int:
    """The length that the user set, or else the one that the model's config states."""
    stated: Any = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    rope = getattr(config, "rope_parameters", None) or {}
    stretched = stated and rope.get("rope_type") in ("linear", "dynamic", "yarn")
    limit = int(stated * (rope.get("factor") or 1)) if stretched else stated
    if limit and (settings[_LENGTH] or 0) > limit:
        raise settings.error(_LENGTH, f"the model has only {limit} positions")
    return int(settings[_LENGTH] or stated or _CONTEXT_IF_UNSTATED)


def step_budget(settings: Settings, share: Share | None = None) -> int:
    """The token budget of a step. It is never below the batch size, so that every running sequence can decode."""
    usual = _GPU_STEP_TOKENS if share and share.device != "cpu" else _CPU_STEP_TOKENS
    return int(max(settings[_STEP_TOKENS] or usual, settings["option.max_rolling_batch_size"]))


def with_room_for(num_tokens: int, settings: Settings, share: Share) -> Settings:
    """Raises the token budget, if need be, so that a step holds that many tokens beside a full batch."""
    needed = num_tokens + settings["option.max_rolling_batch_size"]
    return settings.with_value(_STEP_TOKENS, str(needed)) if needed > step_budget(settings, share) else settings


def slot_capabilities(settings: Settings, max_model_len: int) -> Capabilities:
    num_slots = settings["option.max_rolling_batch_size"]
    return Capabilities(max_model_len, num_slots, step_budget(settings), num_slots, max_model_len, shares_blocks=False)


def one_step_capabilities(
    share: Share, settings: Settings, max_model_len: int, block_size: int, window: int
) -> Capabilities:
    """For a bidirectional encoder, whose cache holds one step. A step may be one text of the longest length."""
    num_rows, num_texts = (
        max(_encoder_budget(settings, share), max_model_len),
        settings["option.max_rolling_batch_size"],
    )
    pool = PoolSize(num_rows // block_size + num_texts)
    return Capabilities(
        max_model_len, num_texts, num_rows, pool.num_blocks, block_size, False, window=window, window_blocks=pool
    )


def whole_text_capabilities(share: Share, settings: Settings, max_model_len: int) -> Capabilities:
    """For an encoder that takes each text in one chunk."""
    sizes = slot_capabilities(settings, max_model_len)
    return replace(sizes, max_step_tokens=_encoder_budget(settings, share), chunks_prefill=False)


def _encoder_budget(settings: Settings, share: Share) -> int:
    is_usual = share.device != "cpu" and not settings[_STEP_TOKENS]
    return _GPU_ENCODER_TOKENS if is_usual else step_budget(settings, share)


def affordable_slots(share: Share, settings: Settings, max_model_len: int, token_bytes: int) -> Capabilities:
    """Capabilities with only as many slots as the memory can hold at full length."""
    room = paged_capabilities(share, settings, max_model_len, 1, Footprint(token_bytes), weight_bytes=0)
    num_slots = min(room.max_sequences, room.num_blocks // room.max_model_len)
    if num_slots < room.max_sequences:
        log.info("%d requests run at a time. A lower %s would allow more", num_slots, _LENGTH)
    size = CacheSize(room.cache_size.block_bytes * room.max_model_len, least_blocks=1)
    slots = slot_capabilities(settings, room.max_model_len)
    return replace(slots, max_sequences=num_slots, num_blocks=num_slots, cache_size=size)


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
    footprint: Footprint,
    weight_bytes: int,
    most_tokens: int | None = None,
) -> Capabilities:
    """Divides one budget among the cache groups. `most_tokens` bounds the size that is chosen if none is set."""
    spare_bytes, max_sequences = share.spare_bytes(weight_bytes), settings["option.max_rolling_batch_size"]
    wanted, whole_context = settings[_TOTAL_TOKENS], -(-max_model_len // block_size) * block_size
    most_tokens = wanted or min(most_tokens or sys.maxsize, max_sequences * whole_context)
    groups = CacheGroups(footprint, block_size, step_budget(settings, share), max_sequences, max_model_len, most_tokens)
    stated, most_alone = wanted or settings[_LENGTH], int((share.memory_bytes - weight_bytes) * _MOST_FOR_ONE_CONTEXT)
    # A grant has no margin taken off, since a lost worker's replacement is granted exactly what that one claimed.
    budget, most_bytes = share.cache_bytes(weight_bytes), min(spare_bytes, most_alone)
    if stated and most_bytes < groups.bytes_for(stated) < most_alone:
        raise NoMemoryError(f"Other models leave too little memory for a KV cache of {stated} tokens.")
    if wanted and (needed := groups.bytes_for(wanted)) > spare_bytes:
        problem = f"that takes {needed >> 20} MiB, and the weights leave {max(0, spare_bytes) >> 20} MiB"
        raise settings.error(_TOTAL_TOKENS, problem)
    if asked := wanted or (settings[_LENGTH] and groups.bytes_for(max_model_len) <= most_bytes and max_model_len):
        budget = max(budget, groups.bytes_for(asked), min(groups.bytes_for(asked, budget), most_bytes))
    length = groups.longest_context(budget, keeps_batch=not (wanted or settings[_LENGTH]))
    if length < 1:
        raise NoMemoryError("The weights leave no memory for a KV cache. Allow more, or set option.quantize=int8.")
    if length < max_model_len:
        if settings[_LENGTH]:
            raise settings.error(_LENGTH, f"the KV cache holds only {length} tokens; see {_TOTAL_TOKENS}")
        log.warning("The context is %d tokens, not %d: the KV cache holds no more", length, max_model_len)
    counts = groups.divide(budget, wanted or length)
    # A GPU's memory is all taken at the start anyway.
    usual_idle = budget if share.device != "cpu" else max(_MIN_IDLE_BYTES, weight_bytes // 2)
    idle_bytes = [budget if wanted else usual_idle] * 2 + [usual_idle]
    full, window, states = (
        PoolSize(count, min(count, idle // size) if size else count)
        for count, size, idle in zip(counts, groups.block_bytes, idle_bytes, strict=True)
    )
    num_bytes = sum(map(operator.mul, counts, groups.block_bytes))
    held = f"{full.num_blocks * block_size} tokens" + (
        f" and {states.num_blocks} recurrent states" if states.num_blocks else ""
    )
    log.info("The KV cache holds %s, and takes up to %d MiB", held, num_bytes >> 20)
    return Capabilities(
        max_model_len=length,
        max_sequences=max_sequences,
        max_step_tokens=groups.max_step_tokens,
        num_blocks=full.num_blocks,
        block_size=block_size,
        shares_blocks=settings["option.enable_prefix_caching"],
        max_idle_blocks=full.max_idle_blocks,
        window=footprint.window,
        window_blocks=window,
        states=states,
        cache_size=_cache_size(groups, counts, wanted or length) if share.device == "cpu" else CacheSize(),
    )


def _cache_size(groups: CacheGroups, counts: list[int], length: int) -> CacheSize:
    other_bytes = sum(map(operator.mul, counts[1:], groups.block_bytes[1:]))
    return CacheSize(groups.block_bytes[0], -(-length // groups.block_size), other_bytes)
