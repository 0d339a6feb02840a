"""Says which models the native backend runs. It judges from the plain config.json, and so imports nothing heavy."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from headrace.checkpoints.quantization import int4_layout
from headrace.contracts.settings import Settings
from headrace.layers.mlp import ACTIVATIONS
from headrace.layers.rope import ROPE_TYPES
from headrace.models import FAMILIES

_WITH_PARTIAL_ROPE = ("phi3", "qwen3_5", "qwen3_next")


def why_unsupported(stored: Mapping[str, Any], weights_dir: Path) -> str | None:
    config = {**stored, **(stored.get("text_config") or {})}
    rope, head = _rope(config), (stored.get("architectures") or ["CausalLM"])[0]
    activation = config.get("hidden_activation") or config.get("hidden_act") or "silu"
    quantization = stored.get("quantization_config") or {}
    layout = int4_layout(quantization)
    obstacles = {
        f"the model type {stored.get('model_type')}": stored.get("model_type") not in FAMILIES,
        "heads other than a language model's": not head.endswith(("CausalLM", "ForConditionalGeneration")),
        f"the activation {activation}": activation not in ACTIVATIONS,
        f"the RoPE scaling {rope['rope_type']}": rope["rope_type"] not in ROPE_TYPES,
        "this family with partial RoPE": {**config, **rope}.get("partial_rotary_factor") not in (None, 1)
        and not str(stored.get("model_type")).startswith(_WITH_PARTIAL_ROPE),
        "attention in both directions": config.get("use_bidirectional_attention"),
        "quantised checkpoints other than AWQ and GPTQ of 4 bits": quantization and not layout,
        f"the quantised layout {layout}": layout not in (None, "gemm", "gptq", "gptq_v2"),
        "layers that are quantised each in its own way": any((quantization.get("dynamic") or {}).values()),
        "experts that GPTQ has reordered": quantization.get("desc_act") and "num_experts_per_tok" in config,
        # Phi-3's repositories keep the code from before `transformers` had it.
        "a model with code of its own": _has_code(config) and stored.get("model_type") != "phi3",
        "weights other than safetensors": not any(weights_dir.glob("model*.safetensors")),
    }
    return next((f"the native backend does not run {what}" for what, present in obstacles.items() if present), None)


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


def _rope(config: Mapping[str, Any]) -> dict[str, Any]:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = rope.get("full_attention") or rope
    return {**rope, "rope_type": rope.get("rope_type") or rope.get("type") or "default"}


def _has_code(config: Mapping[str, Any]) -> bool:
    return "AutoModelForCausalLM" in config.get("auto_map", {})
