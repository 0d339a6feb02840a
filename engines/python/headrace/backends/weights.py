"""Finds a model's weights, in a folder or on the Hub."""

import json
from pathlib import Path
from typing import Any

from headrace.contracts.errors import ConfigError
from headrace.contracts.settings import Settings

_MODEL_ID = "option.model_id"


def find_weights(model_dir: Path | None, settings: Settings) -> Path:
    """`model_dir` is None for a model that was named by its Hub id alone."""
    model_id = settings[_MODEL_ID]
    if not model_id:
        if model_dir is None or not (model_dir / "config.json").is_file():
            looked_for = f"config.json, model.py, and a serving.properties that sets {_MODEL_ID}"
            raise ConfigError(f"{model_dir}: there is no model here: looked for {looked_for}")
        return model_dir
    folder = (model_dir or Path.cwd()) / Path(model_id).expanduser()
    if folder.is_file():
        raise settings.error(_MODEL_ID, "that is a file; name the model's directory")
    if not folder.is_dir():
        folder = _download(model_id, settings)
    if not (folder / "config.json").is_file():
        raise settings.error(_MODEL_ID, f"there is no config.json in {folder}")
    return folder


def read_config(weights_dir: Path) -> dict[str, Any]:
    """The plain config.json, for decisions that should import nothing heavy."""
    file = weights_dir / "config.json"
    try:
        return dict(json.loads(file.read_text(encoding="utf-8")))
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{file}: expected a JSON object: {error}") from error


def _download(model_id: str, settings: Settings) -> Path:
    from huggingface_hub import errors, snapshot_download  # Slow to import, and local models do without.

    def fetch(*patterns: str) -> Path:
        # Of the folders, only the numbered ones of sentence-transformers are needed.
        revision, ignored = settings["option.revision"], ["[!0-9]*/*", "consolidated*"]
        return Path(snapshot_download(model_id, revision=revision, allow_patterns=[*patterns], ignore_patterns=ignored))

    code = ["*.py"] if settings["option.trust_remote_code"] else []
    try:
        folder = fetch("*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.tiktoken", "*.safetensors", *code)
        return folder if any(folder.glob("*.safetensors")) else fetch("*pytorch_model*.bin")
    except errors.HFValidationError as error:
        raise settings.error(_MODEL_ID, "there is no such folder, and it is not a Hub id") from error
    except errors.RevisionNotFoundError as error:
        raise settings.error("option.revision", f"{model_id} has no such revision") from error
    except OSError as error:
        cause = str(error).strip().partition("\n")[0]
        what = f"it at option.revision={settings['option.revision']}" if settings["option.revision"] else "it"
        problem = f"there is no such folder, and the Hub did not supply {what} (a private model needs HF_TOKEN)"
        raise settings.error(_MODEL_ID, f"{problem}: {cause}") from error
