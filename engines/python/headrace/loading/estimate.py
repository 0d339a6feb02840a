"""Estimates a model's memory from its configuration and the sizes of its files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headrace.backends.configuration import load_config
from headrace.backends.sizing import context_length
from headrace.backends.weights import find_onnx, read_config
from headrace.contracts.errors import ConfigError
from headrace.contracts.plan import LoadPlan
from headrace.contracts.settings import Settings

_STORED_BYTES = {"bfloat16": 2, "float16": 2}
_QUANTIZED_BYTES = {"int8": 1.0625, "int4": 0.625}  # With their scales. Some layers of int4 stay in int8.


@dataclass(frozen=True, slots=True)
class Estimate:
    weight_bytes: int
    token_bytes: int | None = None  # Of the KV cache.
    max_model_len: int | None = None


def estimate(plan: LoadPlan, settings: Settings, has_cache: bool) -> Estimate:
    weights = Path(plan.weights)
    weight_bytes = int(sum(each.stat().st_size for each in _files(plan, settings)) * _change_of_size(plan, settings))
    if not (has_cache and read_config(weights)) or (
        settings["option.trust_remote_code"] and "auto_map" in read_config(weights)  # That code is not run here.
    ):
        return Estimate(weight_bytes)
    try:
        config = load_config(plan.weights, settings).get_text_config()
    except (ValueError, OSError) as error:
        raise ConfigError(f"config.json: {str(error).strip().splitlines()[0]}") from error
    return Estimate(weight_bytes, _token_bytes(config, settings), context_length(config, settings))


def _files(plan: LoadPlan, settings: Settings) -> list[Path]:
    weights = Path(plan.weights)
    if weights.is_file():
        return [*weights.parent.glob(weights.name.replace("-00001-of-", "-*-of-"))] or [weights]
    native = [*weights.glob("model*.safetensors")] or [*weights.glob("*.safetensors")] or [*weights.glob("*model*.bin")]
    if (plan.backend == "onnxruntime" or not native) and (graph := find_onnx(weights, settings)):
        return [*graph.parent.glob(f"{graph.name}*"), *graph.parent.glob("model.data")]
    if not native:
        raise ConfigError("There is a config.json, but no safetensors, PyTorch or ONNX weights.")
    return native


def _change_of_size(plan: LoadPlan, settings: Settings) -> float:
    config = read_config(Path(plan.weights))
    if not config or config.get("quantization_config"):
        return 1
    stored = _STORED_BYTES.get(str(config.get("dtype") or config.get("torch_dtype")), 4)
    asked = {"fp32": 4, "bf16": 2}.get(settings["option.dtype"], stored)
    is_never_widened = plan.backend == "native" and plan.share.device == "cpu"
    return _QUANTIZED_BYTES.get(plan.quantize or "", min(asked, stored) if is_never_widened else asked) / stored


def _token_bytes(config: Any, settings: Settings) -> int | None:
    num_heads, num_layers = (getattr(config, each, None) for each in ("num_attention_heads", "num_hidden_layers"))
    if not (isinstance(num_heads, int) and num_layers):
        return None
    head_size = getattr(config, "head_dim", None) or config.hidden_size // num_heads
    num_values = 2 * num_layers * (getattr(config, "num_key_value_heads", None) or num_heads) * head_size
    return int(num_values * (4 if settings["option.dtype"] == "fp32" else 2))
