"""Loads a model's `transformers` config, and applies the RoPE scaling settings to it."""

from pathlib import Path
from typing import Any

from headrace.checkpoints.files import read_config
from headrace.contracts.errors import ConfigError
from headrace.contracts.settings import Settings

_FACTOR = "option.rope_factor"


def scales_rope(settings: Settings) -> bool:
    return bool(settings["option.rope_type"] or settings[_FACTOR])


def load_config(weights_dir: str, settings: Settings) -> Any:
    from transformers import AutoConfig  # The import takes a second, too slow for choosing a backend.

    stored = read_config(Path(weights_dir)) if Path(weights_dir).is_file() else None
    try:
        if stored:
            config = AutoConfig.for_model(**stored)
        else:
            config = AutoConfig.from_pretrained(weights_dir, trust_remote_code=settings["option.trust_remote_code"])
    except Exception as error:  # Each config class validates its fields in its own way.
        raise ConfigError(f"{weights_dir if stored else 'config.json'}: {_cause(error)}") from error
    if text := getattr(config, "text_config", None):  # The text model may be built alone, from its own config.
        text.tie_word_embeddings = any(getattr(own, "tie_word_embeddings", False) for own in (config, text))
    if scales_rope(settings):
        rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
        if (settings[_FACTOR] or 0) < 1:
            raise settings.error(_FACTOR, "expected 1 or more")
        if rope.get("rope_type") not in ("default", "linear", "dynamic"):
            raise settings.error(_FACTOR, "the model has no plain RoPE to scale")
        rope |= {"rope_type": settings["option.rope_type"] or "linear", "factor": settings[_FACTOR]}
    return config


def _cause(error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return "the model has code of its own, which runs only with option.trust_remote_code=true"
    return " ".join(str(error).strip().split("\n\n")[0].split())[:300]
