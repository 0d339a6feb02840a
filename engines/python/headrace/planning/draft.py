"""Finds the draft model that the settings name, and plans its load."""

from dataclasses import replace
from pathlib import Path

from headrace.backends.native.support import why_unsupported
from headrace.contracts.errors import ConfigError
from headrace.contracts.plan import LoadPlan
from headrace.contracts.settings import Setting, Settings
from headrace.sources.weights import find_weights

DRAFT_KEY = "option.speculative_draft_model"
_SHARED_KEYS = ("option.dtype", "option.cache_weights", "option.enforce_eager", "option.enable_prefix_caching")
_MAX_SEQUENCES = 4  # With more there is no room for drafts in a step.


def source_settings(settings: Settings) -> Settings:
    """With none of the large model's revision or file."""
    return Settings([replace(settings.entries[DRAFT_KEY], key="option.model_id", source=DRAFT_KEY)])


def find_draft(model_dir: Path | None, settings: Settings) -> Path | None:
    if not (settings[DRAFT_KEY] and settings["option.speculate"]):
        return None
    try:
        weights = find_weights(model_dir, source_settings(settings))
    except ConfigError as error:
        raise settings.error(DRAFT_KEY, str(error)) from error
    if obstacle := why_unsupported(weights):
        raise settings.error(DRAFT_KEY, obstacle)
    return weights


def plan_draft(weights: Path, large: LoadPlan, settings: Settings) -> tuple[LoadPlan, Settings]:
    """It is quantised as the large model is, and runs whole on the first rank."""
    own = [settings.entries[key] for key in (*_SHARED_KEYS, "option.kv_cache_dtype") if key in settings.entries]
    values = {"option.max_rolling_batch_size": _MAX_SEQUENCES, "option.speculate": 0}
    values |= {"option.max_batch_total_tokens": min(16384, settings["option.max_batch_total_tokens"] or 16384)}
    own += [Setting(key, str(value), DRAFT_KEY) for key, value in values.items()]
    return replace(large, weights=str(weights), share=replace(large.share, num_ranks=1)), Settings(own, are_tidy=True)
