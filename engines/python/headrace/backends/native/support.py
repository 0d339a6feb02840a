"""Says which models the native backend runs. It judges from the plain config.json, and so imports nothing heavy."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from headrace.checkpoints.files import read_config
from headrace.checkpoints.gguf.configs import UnsupportedError
from headrace.checkpoints.gguf.model import read_gguf_config
from headrace.checkpoints.quantization import has_readable_scales, int4_layout, quantization_method, weight_schemes
from headrace.contracts.settings import Settings
from headrace.layers.latent_attention import SIZE_MULTIPLE
from headrace.layers.mlp import ACTIVATIONS
from headrace.layers.model import Model
from headrace.layers.rope import ROPE_TYPES
from headrace.models import ENCODERS, FAMILIES, WRAPPERS

_WITH_PARTIAL_ROPE = ("phi3", "qwen3_5", "qwen3_next", "gemma4")
_WITHOUT_PLAIN_ROPE = ("nemotron_h", "glm4_moe_lite")  # They ignore `partial_rotary_factor`.
# Their repositories keep code that `transformers` now has.
_WITH_OLD_CODE = ("phi3", "nemotron_h", "deepseek_v3", "lfm2_moe")
_LATENT_SIZES = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")


def why_unsupported(weights: Path, heads: tuple[str, ...] = ("CausalLM", "ForConditionalGeneration")) -> str | None:
    try:
        stored = read_gguf_config(weights) if weights.is_file() else read_config(weights)
    except UnsupportedError as error:
        return f"the native backend does not run {error}"
    text, kind = stored.get("text_config") or {}, str(stored.get("model_type"))
    config, kind = {**stored, **text}, text.get("model_type", WRAPPERS[kind]) if kind in WRAPPERS else kind
    rope, head = _rope(config), (stored.get("architectures") or ["CausalLM"])[0]
    activation = next(filter(None, map(config.get, ("hidden_activation", "hidden_act", "mamba_hidden_act"))), "silu")
    quantization = stored.get("quantization_config") or {}
    layout, method = int4_layout(quantization), quantization_method(stored)
    is_readable = layout or has_readable_scales(quantization) or (method == "mxfp4" and kind == "gpt_oss")
    obstacles = {
        f"the model type {kind}": kind not in FAMILIES,
        f"the head of {head}": not head.endswith(heads),
        f"the activation {activation}": activation not in ACTIVATIONS,
        f"the activation {config.get('mlp_hidden_act')}": config.get("mlp_hidden_act") not in (None, "relu2"),
        f"Mamba layers with {activation}": activation != "silu" and {"mamba_n_heads", "mamba_num_heads"} & {*config},
        "latent experts with biases": config.get("moe_latent_size") and config.get("mlp_bias"),
        f"latent attention in sizes that {SIZE_MULTIPLE} does not divide": any(
            (config.get(size) or 0) % SIZE_MULTIPLE for size in _LATENT_SIZES
        ),
        f"the RoPE scaling {rope['rope_type']}": rope["rope_type"] not in ROPE_TYPES,
        "this family with partial RoPE": {**config, **rope}.get("partial_rotary_factor") not in (None, 1)
        and not kind.startswith(_WITH_PARTIAL_ROPE + _WITHOUT_PLAIN_ROPE),
        "attention in both directions": config.get("use_bidirectional_attention") not in (None, False, "vision")
        or config.get("is_causal") is False,
        "quantised checkpoints other than FP8, FP4, 4-bit AWQ and GPTQ, and plain compressed-tensors": quantization
        and not is_readable,
        f"the quantised layout {layout}": layout not in (None, "gemm", "gptq", "gptq_v2"),
        "layers that are quantised each in its own way": any((quantization.get("dynamic") or {}).values()),
        "experts that GPTQ has reordered": _is_reordered(quantization)
        and (config.get("num_experts_per_tok") or config.get("top_k_experts")),
        "a model with code of its own": _has_code(config) and kind not in _WITH_OLD_CODE,
        "weights other than safetensors and GGUF": not (weights.is_file() or any(weights.glob("model*.safetensors"))),
    }
    return _first(obstacles)


def why_unsupported_encoder(weights: Path, classifies: bool) -> str | None:
    config = read_config(weights)
    kind, head = config.get("model_type"), (config.get("architectures") or ["Model"])[0]
    heads = ("ForSequenceClassification", *(() if classifies else ("Model", "ForMaskedLM", "ForPreTraining")))
    activations = {config.get(key, "gelu") for key in ("hidden_act", "hidden_activation", "classifier_activation")}
    obstacles = {
        "an encoder with code of its own": "auto_map" in config,
        "an encoder in a GGUF file, or beside a vision tower": weights.is_file() or kind in WRAPPERS,
        "weights other than safetensors": not any(weights.glob("model*.safetensors")),
    }
    if kind not in ENCODERS:
        scales_logits = config.get("final_logit_softcapping") or config.get("logits_scaling")
        obstacles["a reranker that scales its logits"] = (
            classifies and head.endswith("CausalLM") and bool(scales_logits)
        )
        return _first(obstacles) or why_unsupported(weights, (*heads, "CausalLM"))
    obstacles |= {
        f"the head of {head}": not head.endswith(heads),
        "this encoder's activation": not activations <= ACTIVATIONS.keys(),
        "this family as a decoder": bool(config.get("is_decoder")),
        "relative positions": kind != "modernbert" and config.get("position_embedding_type", "absolute") != "absolute",
        "heads of an odd size": config.get("hidden_size", 0) // config.get("num_attention_heads", 1) % 2,
        "a quantised encoder": "quantization_config" in config,
    }
    return _first(obstacles)


def why_unlike(config: Mapping[str, Any], settings: Settings) -> str | None:
    """Why the native backend's output might differ from `transformers`'. If so, it runs only when chosen by name."""
    if _has_code(config) and settings["option.trust_remote_code"]:
        return "it would leave out the model's own code"
    trained, length = (
        {**_rope(config), **config}.get("original_max_position_embeddings"),
        settings["option.max_model_len"],
    )
    is_short = trained and length and length <= trained
    if config.get("model_type") == "phi3" and _rope(config)["rope_type"] != "default" and not is_short:
        return f"short prompts would get long-context RoPE scaling, unless option.max_model_len is at most {trained}"
    return None


def has_int8_cache(model: Model, settings: Settings) -> bool:
    """Raises if the settings ask for one that the model cannot have."""
    is_asked = settings["option.kv_cache_dtype"] == "int8" and model.is_causal
    if is_asked and not all(getattr(cache, "has_values", True) for cache in model.caches.values()):
        raise settings.error(
            "option.kv_cache_dtype", "latent attention's cache is compressed already, and stays floats"
        )
    return bool(is_asked)


def _first(obstacles: Mapping[str, object]) -> str | None:
    return next((f"the native backend does not run {what}" for what, present in obstacles.items() if present), None)


def _rope(config: Mapping[str, Any]) -> dict[str, Any]:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = rope.get("full_attention") or rope
    return {**rope, "rope_type": rope.get("rope_type") or rope.get("type") or "default"}


def _is_reordered(quantization: Mapping[str, Any]) -> bool:
    """Whether each matrix has its own order of columns. compressed-tensors' `weight` and `static` orders leave none."""
    orders = (scheme.get("actorder") for scheme in weight_schemes(quantization))
    return bool(quantization.get("desc_act")) or any(order in (True, "group", "dynamic") for order in orders)


def _has_code(config: Mapping[str, Any]) -> bool:
    return "AutoModelForCausalLM" in config.get("auto_map", {})
