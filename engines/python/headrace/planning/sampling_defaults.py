"""Reads the sampling values that a model's authors recommend, for requests that set none."""

import json
from pathlib import Path
from typing import Any

from headrace.checkpoints.files import read_config
from headrace.checkpoints.gguf.model import read_sampling
from headrace.contracts.errors import ConfigError, InvalidRequestError
from headrace.contracts.request import MODELS_DEFAULTS
from headrace.contracts.settings import Settings
from headrace.dialects.parameters import Parameters
from headrace.dialects.parsing import read_fields

_OVERRIDE = "option.override_generation_config"


def read_sampling_defaults(weights: Path, settings: Settings) -> dict[str, Any]:
    """Returns fields of Sampling. As in vLLM, the file's `do_sample` is ignored: the request's dialect decides."""
    overrides = _overrides(settings)
    stored = _stored(weights) if settings["option.generation_config"] == "auto" else {}
    try:
        return _checked({name: stored.get(name) for name in MODELS_DEFAULTS if name not in overrides}) | overrides
    except InvalidRequestError as error:
        raise ConfigError(f"{weights}: in its generation config, {error} {_OVERRIDE} can replace it.") from error


def _overrides(settings: Settings) -> dict[str, Any]:
    try:
        given = json.loads(settings[_OVERRIDE] or "{}")
        if isinstance(given, dict) and given.keys() <= {*MODELS_DEFAULTS}:
            return _checked(given)
    except InvalidRequestError as error:
        raise settings.error(_OVERRIDE, str(error)) from error
    except ValueError as error:
        raise settings.error(_OVERRIDE, f'expected JSON, such as {{"temperature": 0.7}}: {error}') from error
    raise settings.error(_OVERRIDE, f"expected a JSON object with some of {', '.join(MODELS_DEFAULTS)}")


def _stored(weights: Path) -> dict[str, Any]:
    if weights.is_file():
        return read_sampling(weights)
    # Checkpoints that predate generation_config.json have the values in config.json.
    return read_config(weights, "generation_config.json") or read_config(weights)


def _checked(values: dict[str, Any]) -> dict[str, Any]:
    return read_fields(values, Parameters).given_sampling()
