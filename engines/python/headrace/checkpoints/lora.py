"""Reads a LoRA adapter in PEFT's format."""

import hashlib
import json
import math
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from headrace.checkpoints.safetensors import Checkpoint
from headrace.contracts.adapter import Adaptable, Adapter, Factors
from headrace.contracts.errors import ConfigError
from headrace.kernels.bfloat16 import to_float32
from headrace.storage.cache_files import cache_dir
from headrace.storage.cached_folder import cached_folder
from headrace.storage.identity import stamp

_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
# These keys are honoured, or are implied by the tensors, or matter only to training. Any other key must be unset.
_UNDERSTOOD = frozenset(
    """r lora_alpha use_rslora rank_pattern alpha_pattern target_modules exclude_modules layers_to_transform
    layers_pattern fan_in_fan_out task_type auto_mapping peft_version base_model_name_or_path revision inference_mode
    lora_dropout megatron_core qalora_group_size eva_config runtime_config ensure_weight_tying merge_weights""".split()  # noqa: SIM905
)
_PLAIN_VALUES: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}


def load_adapter(folder: Path, runner: object) -> Adapter:
    if not isinstance(runner, Adaptable):
        raise ConfigError("Adapters need the native or the transformers backend.")
    if (folder / "model.py").exists():
        raise ConfigError(f"{folder}: an adapter's model.py is not supported; move its formatters to the model's")
    try:
        factors = read_factors(folder)
        packed = runner.pack_adapter(factors)
    except ConfigError as error:
        raise ConfigError(f"{folder}: {str(error).removeprefix(f'{folder}: ')}") from error
    digest = hashlib.sha256()
    for name, (a, b) in sorted(factors.items()):
        digest.update(f"{name} {len(a)}".encode() + a.tobytes() + b.tobytes())
    return Adapter(digest.digest(), packed)


def read_adapter_config(folder: Path) -> dict[str, Any]:
    try:
        config = dict(json.loads((folder / "adapter_config.json").read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ConfigError(f"{folder}: adapter_config.json cannot be read: {error}") from error
    for name, value in config.items():
        if value and name not in _UNDERSTOOD and value not in _PLAIN_VALUES.get(name, ()):
            raise ConfigError(f"{folder}: adapter_config.json sets {name} to {value!r}, which is not supported")
    if isinstance(config.get("use_rslora"), str):
        raise ConfigError(f"{folder}: adapter_config.json must have use_rslora as true or false, without quotes")
    return config


def read_factors(folder: Path) -> Factors:
    """Reads A and B for each layer, with the adapter's scale multiplied into B."""
    config = read_adapter_config(folder)
    checkpoint = Checkpoint(_as_safetensors(folder), "adapter_model")
    found: dict[str, dict[str, Any]] = {}
    for name, shape in checkpoint.shapes().items():
        if not (match := _TENSOR.fullmatch(name)) or len(shape) != 2 or 0 in shape:
            raise ConfigError(f"{folder}: it has the tensor {name}; only factors of linear layers are supported")
        found.setdefault(match[1], {})[match[2]] = to_float32(checkpoint.read(name, *shape)).copy()
    if not found:
        raise ConfigError(f"{folder}: it has no tensors")
    factors = {}
    for name, pair in found.items():
        rank, alpha = _setting(config, "r", "rank_pattern", name), _setting(config, "lora_alpha", "alpha_pattern", name)
        if len(pair) < 2 or not len(pair["A"]) == pair["B"].shape[1] == rank:
            raise ConfigError(
                f"{folder}: {name} needs a lora_A and a lora_B of rank {rank:g}, as adapter_config.json says"
            )
        factors[name] = (
            pair["A"],
            pair["B"] * np.float32(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)),
        )
        if not all(np.isfinite(factor).all() for factor in factors[name]):
            raise ConfigError(f"{folder}: the factors of {name} are not finite")
    return factors


def check_shapes(factors: Factors, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """`shapes` has the outputs and inputs of each layer that can be adapted."""
    for name, (a, b) in factors.items():
        if name not in shapes:
            raise ConfigError(
                f"it adapts {name}, which this model lacks or cannot adapt: only linear layers in blocks can be"
            )
        if (found := (len(b), a.shape[1])) != shapes[name]:
            raise ConfigError(f"it was made for another model: its {name} is {found}, not {shapes[name]}")


def _setting(config: Mapping[str, Any], key: str, pattern_key: str, layer: str) -> float:
    try:
        patterns = (config.get(pattern_key) or {}).items()
        own = (value for pattern, value in patterns if re.fullmatch(rf"(.*\.)?({pattern})", layer))
        return float(next(own, config.get(key, 8)))
    except (re.error, AttributeError, TypeError, ValueError) as error:
        raise ConfigError(f"adapter_config.json has an unusable {key} or {pattern_key}: {error}") from error


def _as_safetensors(folder: Path) -> Path:
    """A pickle is converted in another process, because a native worker has no PyTorch."""
    if (folder / "adapter_model.safetensors").is_file():
        return folder
    if not (pickle := folder / "adapter_model.bin").is_file():
        raise ConfigError(f"{folder}: there is no adapter_model.safetensors or adapter_model.bin")

    def convert(target: Path) -> None:
        command = [sys.executable, "-P", "-m", "headrace.checkpoints.conversion", str(pickle), str(target)]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise ConfigError(done.stderr.strip().rpartition("\n")[2])

    return cached_folder(cache_dir("adapters"), stamp(pickle), convert)
