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
from headrace.contracts.adapter import Adaptable, Adapter, Tuning
from headrace.contracts.errors import ConfigError
from headrace.contracts.extras import has_pytorch, needs
from headrace.kernels.bfloat16 import to_float32
from headrace.storage.cache_files import cache_dir
from headrace.storage.cached_folder import cached_folder
from headrace.storage.stamps import stamp

_ROLES = {  # By the end of a tensor's name. The longest that fits counts.
    "lora_A.weight": "a",
    "lora_B.weight": "b",
    "lora_embedding_A": "a",
    "lora_embedding_B": "b",
    "lora_B.bias": "extra_bias",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
    "token_adapter.trainable_tokens_delta": "rows",
    "token_adapter.base_layer.weight": "shared_weight",
    "base_layer.weight": "shared_weight",
    "original_module.weight": "shared_weight",
    "modules_to_save.weight": "weight",
    "base_layer.bias": "bias",
    "weight": "weight",
    "bias": "bias",
}
_TENSOR = re.compile(rf"base_model\.model\.(.+?)\.({'|'.join(map(re.escape, _ROLES))})")
# These keys are honoured, or are implied by the tensors, or matter only to training. Any other key must be unset.
_UNDERSTOOD = frozenset(
    """r lora_alpha use_rslora rank_pattern alpha_pattern target_modules exclude_modules layers_to_transform
    layers_pattern fan_in_fan_out task_type auto_mapping peft_version base_model_name_or_path revision inference_mode
    lora_dropout megatron_core qalora_group_size eva_config runtime_config ensure_weight_tying merge_weights
    use_dora lora_bias modules_to_save trainable_token_indices""".split()  # noqa: SIM905
)
_PLAIN_VALUES: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "bias": ["none", "all", "lora_only"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}


def load_adapter(folder: Path, runner: object) -> Adapter:
    if not isinstance(runner, Adaptable):
        raise ConfigError("Adapters need the native or the transformers backend.")
    try:
        tuning = read_tuning(folder)
        packed = runner.pack_adapter(tuning)
    except ConfigError as error:
        raise ConfigError(f"{folder}: {str(error).removeprefix(f'{folder}: ')}") from error
    digest = hashlib.sha256()
    for name, tensors in sorted(tuning.items()):
        for role, tensor in sorted(tensors.items()):
            digest.update(f"{name} {role} {tensor.shape}".encode())
            digest.update(np.ascontiguousarray(tensor).data)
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


def read_tuning(folder: Path) -> Tuning:
    config = read_adapter_config(folder)
    checkpoint = Checkpoint(_as_safetensors(folder), "adapter_model")
    tuning: dict[str, dict[str, Any]] = {}
    for name, shape in checkpoint.shapes().items():
        if not (match := _TENSOR.fullmatch(name)) or not shape or 0 in shape:
            raise ConfigError(f"{folder}: it has the tensor {name}, which is not one of LoRA's")
        tuning.setdefault(match[1], {})[_ROLES[match[2]]] = to_float32(checkpoint.read(name, *shape)).copy()
    if not tuning:
        raise ConfigError(f"{folder}: it has no tensors")
    for name, tensors in tuning.items():
        if tensors.keys() & {"a", "b", "extra_bias", "magnitude"}:
            _scale(name, tensors, config, folder)
        if "rows" in tensors:
            tensors["row_ids"] = _trained_tokens(config, name)
        if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
            raise ConfigError(f"{folder}: the tensors of {name} are not finite")
    return tuning


def _scale(name: str, tensors: dict[str, Any], config: Mapping[str, Any], folder: Path) -> None:
    rank, alpha = _setting(config, "r", "rank_pattern", name), _setting(config, "lora_alpha", "alpha_pattern", name)
    if not ({"a", "b"} <= tensors.keys() and len(tensors["a"]) == tensors["b"].shape[-1] == rank):
        raise ConfigError(f"{folder}: {name} needs a lora_A and a lora_B of rank {rank:g}, as adapter_config.json says")
    if bool(config.get("use_dora")) != ("magnitude" in tensors):
        raise ConfigError(f"{folder}: use_dora in adapter_config.json does not agree with the tensors of {name}")
    for role in tensors.keys() & {"b", "extra_bias"}:
        tensors[role] *= np.float32(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))


def _trained_tokens(config: Mapping[str, Any], layer: str) -> Any:
    """The config has one list, or a list for each layer. A tied layer may have none of its own."""
    listed = config.get("trainable_token_indices") or []
    if isinstance(listed, dict):
        listed = next((ids for name, ids in listed.items() if layer.endswith(name)), next(iter(listed.values())))
    if not (isinstance(listed, list) and all(isinstance(number, int) for number in listed)):
        raise ConfigError("adapter_config.json has an unusable trainable_token_indices")
    return np.array(listed, np.float32)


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
        if not has_pytorch():
            raise ConfigError(f"reading {pickle.name} {needs('torch')}")
        command = [sys.executable, "-P", "-m", "headrace.checkpoints.conversion", str(pickle), str(target)]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise ConfigError(done.stderr.strip().rpartition("\n")[2])

    return cached_folder(cache_dir("adapters"), stamp(pickle), convert)
