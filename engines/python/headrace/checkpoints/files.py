"""Tells which forms of weights a folder holds."""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from headrace.checkpoints.gguf.configs import UnsupportedError
from headrace.checkpoints.gguf.model import read_gguf_config
from headrace.contracts.errors import ConfigError
from headrace.contracts.settings import Settings

MERGED = "merged"  # A subfolder of an adapter: the base model with the adapter merged in.
MERGED_FROM = "adapter.sha256"  # A file in MERGED: the adapter's digest.

MODEL_KEY = "option.model_id"
FILE_KEY = "option.model_file"
NOT_A_MODEL = re.compile(r"mmproj|-(?!00001)\d{5}-of-\d{5}\.gguf$")  # A vision projector, or a later shard.
ONNX_FOLDERS = ("", "onnx/", "deployment/")
ONNX_NAMES = ("model", "decoder_model_merged", "decoder_with_past_model", "model_quantized")


def find_onnx(folder: Path, settings: Settings) -> Path | None:
    if named := settings[FILE_KEY]:
        found = [folder / place / named for place in ONNX_FOLDERS if (folder / place / named).is_file()]
        if not found:
            raise settings.error(FILE_KEY, f"there is no such file in {folder}")
        return Path(found[0])
    usual = (folder / f"{place}{name}.onnx" for name in ONNX_NAMES for place in ONNX_FOLDERS)
    return next((file for file in usual if file.is_file()), None) or only_file(onnx_files(folder), settings)


def is_adapter(folder: Path) -> bool:
    has_own_weights = any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))
    return (folder / "adapter_config.json").is_file() and not has_own_weights


def adapter_digest(folder: Path) -> str:
    files = sorted([*folder.glob("adapter_config.json"), *folder.glob("adapter_model.*")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def is_onnx_only(weights: Path) -> bool:
    return bool(onnx_files(weights)) and not has_pytorch_weights(weights)


def wants_onnx(weights: Path, settings: Settings) -> bool:
    return is_onnx_only(weights) or "onnxruntime" in (settings["option.engine"], settings["engine"])


def read_config(weights: Path, name: str = "config.json") -> dict[str, Any]:
    """The plain config.json, for decisions that should import nothing heavy. Empty if there is none.

    A GGUF file has one if the native backend runs it.
    """
    file = weights / name
    if weights.is_file() and name == "config.json":
        with suppress(UnsupportedError, ConfigError):  # The backend that is chosen reports a fault.
            return read_gguf_config(weights)
    try:
        return dict(json.loads(file.read_text(encoding="utf-8"))) if file.exists() else {}
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{file}: expected a JSON object: {error}") from error


def onnx_files(folder: Path) -> list[Path]:
    return [file for place in ONNX_FOLDERS for file in folder.glob(f"{place}*.onnx")]


def has_pytorch_weights(folder: Path) -> bool:
    return any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin"))


def only_file(files: list[Path], settings: Settings) -> Path | None:
    if len(files) > 1:
        raise settings.error(FILE_KEY, f"set it to one of {', '.join(sorted(file.name for file in files))}")
    return next(iter(files), None)


def stored_dtype(config: dict[str, Any]) -> str:
    """The type of the weights by PyTorch's name, such as bfloat16."""
    sources = config, config.get("text_config") or {}
    return str(next((own[key] for own in sources for key in ("dtype", "torch_dtype") if own.get(key)), "float32"))
