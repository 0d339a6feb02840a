"""Enforces SageMaker's secure mode, in which the platform forbids a model's files to bring code of their own."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from headrace.checkpoints.files import read_config
from headrace.contracts.errors import ConfigError
from headrace.contracts.settings import Settings

_MODE, _CONTROLS, _CHANNELS = "SAGEMAKER_SECURE_MODE", "SAGEMAKER_SECURITY_CONTROLS", "SAGEMAKER_UNTRUSTED_CHANNELS"
_SCRIPTS = "DISALLOW_CUSTOM_INFERENCE_SCRIPTS"
_REQUIREMENTS = "DISALLOW_REQUIREMENTS_TXT"
_PICKLES = "DISALLOW_PICKLE_FILES"
_REMOTE_CODE = "DISALLOW_TRUST_REMOTE_CODE"
_TEMPLATES = "DISALLOW_CHAT_TEMPLATE"
_KNOWN = (_SCRIPTS, _REQUIREMENTS, _PICKLES, _REMOTE_CODE, _TEMPLATES)

_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
# LMI allows none of these keys under any controls. Each key can run other code, or send requests elsewhere.
_FORBIDDEN_KEYS = (
    "option.env",
    "option.handler",
    "option.pythonExecutable",
    "option.worker_address",
    "option.ray_address",
    "option.offload_folder",
)


def read_controls() -> set[str] | None:
    """None outside secure mode. A control that cannot be enforced stops the server."""
    if os.environ.get(_MODE, "").strip().lower() != "true":
        return None
    if _CONTROLS not in os.environ:
        raise ConfigError(f"{_MODE} is true, and {_CONTROLS} is not set")
    controls = set(re.findall(r"[^,\s]+", os.environ[_CONTROLS]))
    if unknown := controls - {*_KNOWN}:
        raise ConfigError(f"{_CONTROLS}: Headrace cannot enforce {min(unknown)}; it knows {', '.join(_KNOWN)}")
    return controls


def check_model(model_dir: Path | None, settings: Settings) -> None:
    if (controls := read_controls()) is None:
        return
    entry_point = settings["option.entryPoint"] or "DEFAULT"
    breaches = {key: _MODE for key in _FORBIDDEN_KEYS if settings[key] != Settings()[key]}
    if _SCRIPTS in controls and entry_point != "DEFAULT" and not entry_point.startswith("djl_python."):
        breaches["option.entryPoint"] = _SCRIPTS
    if _REMOTE_CODE in controls and settings["option.trust_remote_code"]:
        breaches["option.trust_remote_code"] = _REMOTE_CODE
    if _TEMPLATES in controls and settings["option.chat_template"]:
        breaches["option.chat_template"] = _TEMPLATES
    for key, control in breaches.items():
        raise settings.error(key, f"{control} forbids it")
    channels = [Path(path.strip()) for path in os.environ.get(_CHANNELS, "").split(",") if path.strip()]
    if missing := [channel for channel in channels if not channel.is_dir()]:
        raise ConfigError(f"{_CHANNELS}: {missing[0]} is not a folder")
    _refuse([*_code_in(model_dir), *(found for channel in channels for found in _untrusted_in(channel))], controls)


def check_adapter(folder: Path) -> None:
    if controls := read_controls():
        _refuse([*_code_in(folder), *((file, _PICKLES) for file in _pickles_in(folder))], controls)


def _refuse(findings: Iterable[tuple[Path, str]], controls: set[str]) -> None:
    for file, control in findings:
        if control in controls:
            raise ConfigError(f"{file}: {control} forbids it")


def _code_in(folder: Path | None) -> Iterator[tuple[Path, str]]:
    """Each code file, with the control that forbids it."""
    for name, control in (("model.py", _SCRIPTS), ("requirements.txt", _REQUIREMENTS)):
        if folder and (folder / name).exists():
            yield folder / name, control


def _untrusted_in(channel: Path) -> Iterator[tuple[Path, str]]:
    yield from ((file, _PICKLES) for file in _pickles_in(channel))
    for file in channel.rglob("*"):
        is_config = file.name in ("tokenizer_config.json", "chat_template.json")
        if file.suffix == ".jinja" or (is_config and "chat_template" in read_config(file.parent, file.name)):
            yield file, _TEMPLATES


def _pickles_in(folder: Path) -> Iterator[Path]:
    return (file for file in folder.rglob("*") if file.suffix.lower() in _PICKLE_SUFFIXES)
