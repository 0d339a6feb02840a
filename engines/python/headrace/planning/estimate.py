"""Estimates a model's memory from its configuration and the sizes of its files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headrace.backends.native.support import has_int8_cache
from headrace.backends.sizing import context_length
from headrace.backends.transformers.precision import widens
from headrace.checkpoints.config import load_config
from headrace.checkpoints.files import find_onnx, read_config, stored_dtype
from headrace.checkpoints.gguf.header import read_header
from headrace.checkpoints.gguf.model import packed_bytes
from headrace.checkpoints.quantization import quantization_method
from headrace.contracts.cache import Footprint
from headrace.contracts.errors import ConfigError
from headrace.contracts.plan import LoadPlan
from headrace.contracts.settings import Settings
from headrace.layers.cache import KeysAndValues, footprint_of
from headrace.layers.weights import Role
from headrace.models import build_model
from headrace.models.llama import head_size

ON_TRANSFORMERS = ("transformers", "accelerate", "deepspeed")
_WIDENED_ON_A_CPU = {"fp8": 2.0, "mxfp4": 3.0}  # By how much the files grow as `transformers` makes bfloat16 of them.
_STORED_BYTES = {"bfloat16": 2, "float16": 2}
_QUANTIZED_BYTES = {"int8": 1.0625, "int4": 0.594}  # Per weight, with scales.


@dataclass(frozen=True, slots=True)
class Estimate:
    weight_bytes: int
    footprint: Footprint | None = None  # The KV cache's size per token, and the recurrent state's.
    max_model_len: int | None = None


def estimate(plan: LoadPlan, settings: Settings, has_cache: bool) -> Estimate:
    weights = Path(plan.weights)
    weight_bytes = int(sum(file.stat().st_size for file in _files(plan, settings)) * _size_ratio(plan, settings))
    if not (has_cache and read_config(weights)) or (
        settings["option.trust_remote_code"] and "auto_map" in read_config(weights)  # Check runs no remote code.
    ):
        return Estimate(weight_bytes)
    config = load_config(plan.weights, settings)
    text, kv_item_bytes = config.get_text_config(), 4 if settings["option.dtype"] == "fp32" else 2
    if plan.backend != "native":
        return Estimate(weight_bytes, _plain_footprint(text, kv_item_bytes), context_length(text, settings))
    model = build_model(config)
    if weights.is_file():
        weight_bytes = packed_bytes(read_header(weights), on_gpu=plan.share.device != "cpu")
    elif (
        quantization_method(read_config(weights)) is None
    ):  # The files may also hold a vision tower, which is not loaded.
        usual = _bytes_per_weight(plan, settings)
        in_blocks = sum(linear.num_weights for linear in model.linears if linear.role is Role.BLOCK)
        weight_bytes = int(in_blocks * usual + (model.num_weights - in_blocks) * max(usual, _QUANTIZED_BYTES["int8"]))
    item_bytes = _QUANTIZED_BYTES["int8"] if has_int8_cache(model, settings) else kv_item_bytes
    return Estimate(weight_bytes, footprint_of(model.caches.values(), item_bytes), context_length(text, settings))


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


def _size_ratio(plan: LoadPlan, settings: Settings) -> float:
    config = read_config(Path(plan.weights))
    method = quantization_method(config)
    if plan.backend != "native" and plan.share.device == "cpu" and method in _WIDENED_ON_A_CPU:
        return _WIDENED_ON_A_CPU[method]
    if not config or method or Path(plan.weights).is_file():
        return 1
    return _bytes_per_weight(plan, settings) / _stored_bytes(plan)


def _bytes_per_weight(plan: LoadPlan, settings: Settings) -> float:
    stored = _stored_bytes(plan)
    asked = {"fp32": 4, "bf16": 2}.get(settings["option.dtype"], stored)
    if plan.backend in ON_TRANSFORMERS and widens(Path(plan.weights), settings, plan.share):
        return 4
    is_never_widened = plan.backend == "native" and plan.share.device == "cpu"
    return _QUANTIZED_BYTES.get(plan.quantize or "", min(asked, stored) if is_never_widened else asked)


def _stored_bytes(plan: LoadPlan) -> int:
    return _STORED_BYTES.get(stored_dtype(read_config(Path(plan.weights))), 4)


def _plain_footprint(config: Any, kv_item_bytes: int) -> Footprint | None:
    """Assumes that every attention layer keeps all tokens, as they may on every backend but the native one."""
    if not getattr(config, "num_hidden_layers", None):
        return None
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    caches = []
    for layer, kind in zip(config.per_layer_config, kinds, strict=False):
        num_heads = getattr(layer, "num_attention_heads", None)
        if isinstance(num_heads, int) and kind.endswith("attention") and kind != "linear_attention":
            num_kv_heads = getattr(layer, "num_key_value_heads", None) or num_heads
            caches.append(KeysAndValues(num_heads, num_kv_heads, head_size(layer), None))
    return footprint_of(caches, kv_item_bytes) if caches else None
