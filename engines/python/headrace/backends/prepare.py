"""Decides how a model will be loaded: fetches its files, picks its backend, shares out the machine."""

import json
import logging
from pathlib import Path
from typing import Any

from headrace.backends import machine
from headrace.backends.native.architecture import why_unsupported
from headrace.contracts.errors import ConfigError
from headrace.contracts.plan import LoadPlan
from headrace.contracts.settings import Settings

log = logging.getLogger(__name__)

_MODEL_ID = "option.model_id"
_CACHE_SHARE = 0.5  # For all models' caches together. The rest is for activations, and for other processes.


def prepare(model_dir: Path | None, settings: Settings, num_workers: int, num_models: int = 1) -> LoadPlan:
    """`model_dir` is None for a model that was named by its Hub id alone."""
    for warning in settings.warnings():
        log.warning("%s It is ignored.", warning)
    if model_dir and (model_dir / "model.py").exists():
        raise ConfigError(f"{model_dir / 'model.py'}: custom handlers are not supported")
    if not (settings["option.entryPoint"] or "djl_python.").startswith("djl_python."):
        raise settings.error("option.entryPoint", "custom handlers are not supported")
    weights_dir = _find_weights(model_dir, settings)
    backend = _choose_backend(weights_dir, settings)
    num_cpus = machine.allowed_cpus()
    num_threads = settings["option.num_cores"] or max(1, num_cpus // num_workers)
    log.info("Backend %s, %d compute threads in each worker, %d CPUs allowed", backend, num_threads, num_cpus)
    memory_bytes = machine.available_memory_bytes() // num_workers
    return LoadPlan(str(weights_dir), backend, num_threads, memory_bytes, _CACHE_SHARE / num_models)


def _find_weights(model_dir: Path | None, settings: Settings) -> Path:
    model_id = settings[_MODEL_ID]
    if not model_id:
        if model_dir is None or not (model_dir / "config.json").is_file():
            raise ConfigError(f"{model_dir}: found neither config.json nor a serving.properties that sets {_MODEL_ID}")
        return model_dir
    folder = (model_dir or Path.cwd()) / Path(model_id).expanduser()
    if folder.is_file():
        raise settings.error(_MODEL_ID, "that is a file; name the model's directory")
    if not folder.is_dir():
        folder = _download(model_id, settings)
    if not (folder / "config.json").is_file():
        raise settings.error(_MODEL_ID, f"there is no config.json in {folder}")
    return folder


def _download(model_id: str, settings: Settings) -> Path:
    from huggingface_hub import errors, snapshot_download  # Slow to import, and local models do without.

    def fetch(*patterns: str) -> Path:
        revision, ignored = settings["option.revision"], ["*/*", "consolidated*"]
        return Path(snapshot_download(model_id, revision=revision, allow_patterns=[*patterns], ignore_patterns=ignored))

    code = ["*.py"] if settings["option.trust_remote_code"] else []
    try:
        folder = fetch("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.safetensors", *code)
        return folder if any(folder.glob("*.safetensors")) else fetch("pytorch_model*.bin")
    except errors.HFValidationError as error:
        hint = "; quotes, and a comment on the same line, are part of the value" if {*"\"'#"} & {*model_id} else ""
        raise settings.error(_MODEL_ID, f"there is no such folder, and it is not a Hub id{hint}") from error
    except errors.RevisionNotFoundError as error:
        raise settings.error("option.revision", f"{model_id} has no such revision") from error
    except OSError as error:
        cause = str(error).strip().partition("\n")[0]
        what = f"it at option.revision={settings['option.revision']}" if settings["option.revision"] else "it"
        problem = f"there is no such folder, and the Hub did not supply {what} (a private model needs HF_TOKEN)"
        raise settings.error(_MODEL_ID, f"{problem}: {cause}") from error


def _choose_backend(weights_dir: Path, settings: Settings) -> str:
    obstacle = why_unsupported(_read_config(weights_dir / "config.json"), weights_dir)
    backend: str = settings["option.engine"]
    if backend == "native" and obstacle:
        raise settings.error("option.engine", f"{obstacle}; use transformers")
    if backend == "auto":
        backend = "transformers" if obstacle else "native"
    if backend != "native" and settings["option.quantize"] != "none":
        raise settings.error("option.quantize", f"only the native backend quantises, and this model runs on {backend}")
    return backend


def _read_config(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_text(encoding="utf-8")))
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{file}: expected a JSON object: {error}") from error
