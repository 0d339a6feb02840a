"""Finds the draft model that the settings name, and plans its load."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from headrace.backends.native.support import why_unsupported
from headrace.checkpoints.files import MODEL_KEY
from headrace.contracts.errors import ConfigError
from headrace.contracts.plan import LoadPlan
from headrace.contracts.settings import Setting, Settings
from headrace.planning.estimate import estimate
from headrace.planning.notes import Notes
from headrace.sources.weights import find_weights

T = TypeVar("T")

DRAFT_KEY = "option.speculative_draft_model"
_SHARED_KEYS = ("option.dtype", "option.cache_weights", "option.enforce_eager", "option.enable_prefix_caching")
_MOST_COST = 0.5
_MAX_SEQUENCES = 4  # With more there is no room for drafts in a step.
_MAX_TOKENS = 16384  # In its cache.
_STATES_PER_SEQUENCE = 6  # With those of its drafts, and snapshots.


class DraftPlan(NamedTuple):
    load: LoadPlan
    settings: Settings
    cost: float  # Its weights as a share of the large model's, and so about its share of a step's time.
    num_bytes: int  # With its cache.


def find_draft_with(find: Callable[[Settings], T], settings: Settings) -> T:
    """Calls a function for `option.model_id` on the draft model, with none of the large one's revision or file."""
    entry = replace(settings.entries[DRAFT_KEY], key=MODEL_KEY)
    try:
        return find(Settings([entry]))
    except ConfigError as error:
        raise settings.error(DRAFT_KEY, str(error).rpartition(f"{MODEL_KEY}={entry.value}: ")[2]) from error


def find_draft(model_dir: Path | None, settings: Settings) -> Path | None:
    if not (settings[DRAFT_KEY] and settings["option.speculate"]):
        return None
    weights = find_draft_with(partial(find_weights, model_dir), settings)
    if obstacle := why_unsupported(weights):
        raise settings.error(DRAFT_KEY, obstacle)
    return weights


def plan_draft(weights: Path, large: LoadPlan, settings: Settings, notes: Notes) -> DraftPlan:
    """It is quantised as the large model is, and runs whole on the first rank."""
    own = [settings.entries[key] for key in (*_SHARED_KEYS, "option.kv_cache_dtype") if key in settings.entries]
    values = {"option.max_rolling_batch_size": _MAX_SEQUENCES, "option.speculate": 0}
    num_tokens = min(_MAX_TOKENS, settings["option.max_batch_total_tokens"] or _MAX_TOKENS)
    values["option.max_batch_total_tokens"] = num_tokens
    own += [Setting(key, str(value), DRAFT_KEY) for key, value in values.items()]
    plan = replace(large, weights=str(weights), share=replace(large.share, num_ranks=1))
    needs = estimate(plan, own_settings := Settings(own, are_tidy=True), has_cache=True)
    assert needs.footprint
    sequence_bytes = needs.footprint.sequence_bytes(num_tokens // _MAX_SEQUENCES)
    cache_bytes = _MAX_SEQUENCES * (sequence_bytes + (_STATES_PER_SEQUENCE - 1) * needs.footprint.state_bytes)
    cost = needs.weight_bytes / estimate(large, settings, has_cache=True).weight_bytes
    if cost > _MOST_COST:
        notes.warn(f"The draft model has {cost:.0%} of this model's size, which is too much to save time")
    return DraftPlan(plan, own_settings, cost, needs.weight_bytes + cache_bytes)
