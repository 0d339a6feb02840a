"""Says which models the native backend runs. It judges from the plain config.json, and so imports nothing heavy."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from headrace.backends.native.architecture import ACTIVATIONS, DESCRIPTIONS
from headrace.contracts.settings import Settings

_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "longrope", "llama3")


def why_unsupported(stored: Mapping[str, Any], weights_dir: Path) -> str | None:
    config = {**stored, **(stored.get("text_config") or {})}
    rope, head = _rope(config), (stored.get("architectures") or ["CausalLM"])[0]
    activation = config.get("hidden_activation") or config.get("hidden_act") or "silu"
    quantization = stored.get("quantization_config") or {}
    layout = int4_layout(quantization)
    obstacles = {
        f"the model type {stored.get('model_type')}": stored.get("model_type") not in DESCRIPTIONS,
        "heads other than a language model's": not head.endswith(("CausalLM", "Gemma3ForConditionalGeneration")),
        f"the activation {activation}": activation not in ACTIVATIONS,
        f"the rotary scaling {rope['rope_type']}": rope["rope_type"] not in _ROPE_TYPES,
        "partly rotated heads": {**config, **rope}.get("partial_rotary_factor") not in (None, 1),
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
    """How its answers might differ from those of `transformers`, so that it runs the model only if it is named."""
    if _has_code(config) and settings["option.trust_remote_code"]:
        return "it would leave out the model's own code"
    trained, length = (
        {**_rope(config), **config}.get("original_max_position_embeddings"),
        settings["option.max_model_len"],
    )
    is_short = trained and length and length <= trained
    if config.get("model_type") == "phi3" and _rope(config)["rope_type"] != "default" and not is_short:
        return f"short prompts would get the rotation for long ones, unless option.max_model_len is at most {trained}"
    return None


def int4_layout(quantization: Mapping[str, Any]) -> str | None:
    """From a `quantization_config`. AWQ's usual one is called gemm."""

    def word(*keys: str) -> str:
        return str(next(filter(None, map(quantization.get, keys)), "")).lower()

    if word("bits") != "4":
        return None
    gptq = "marlin" if word("is_marlin_format") else word("checkpoint_format", "format") or "gptq"
    return {"awq": word("version", "format") or "gemm", "gptq": gptq}.get(word("quant_method"))


def _rope(config: Mapping[str, Any]) -> dict[str, Any]:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = rope.get("full_attention") or rope
    return {**rope, "rope_type": rope.get("rope_type") or rope.get("type") or "default"}


def _has_code(config: Mapping[str, Any]) -> bool:
    return "AutoModelForCausalLM" in config.get("auto_map", {})
