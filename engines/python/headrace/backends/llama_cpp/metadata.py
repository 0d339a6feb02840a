"""Reads the recommended sampling values that a GGUF file carries."""

import json
from pathlib import Path
from typing import Any

import llama_cpp as llama

from headrace.backends.llama_cpp.runner import read_metadata, start_library

_NAMES = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def read_sampling(file: Path) -> dict[str, Any]:
    """The values under generation_config.json's names. Empty for an unreadable file: loading it will say why."""
    start_library()
    options = llama.llama_model_default_params()
    options.vocab_only = True
    if not (model := llama.llama_model_load_from_file(bytes(file), options)):
        return {}
    try:
        stored = {name: read_metadata(model, f"general.sampling.{key}") for key, name in _NAMES.items()}
        return {name: json.loads(text) for name, text in stored.items() if text}
    finally:
        llama.llama_model_free(model)
