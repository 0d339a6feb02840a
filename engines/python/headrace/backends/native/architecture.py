"""Describes the decoders that the native backend runs, apart from any device."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "longrope", "llama3")


@dataclass(frozen=True, slots=True)
class Architecture:
    """A pre-norm decoder with rotary attention and a SiLU-gated feed-forward layer, under Llama's tensor names."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_query_heads: int
    num_kv_heads: int
    head_size: int
    windows: tuple[int | None, ...]  # For each layer, how many positions a query sees. None is all.
    norm_epsilon: float
    ties_embeddings: bool
    norms_heads: bool = False


def describe(config: Any) -> Architecture:
    """`config` is a `transformers` configuration of a supported type."""
    return _DESCRIPTIONS[config.model_type](config)


def why_unsupported(config: Mapping[str, Any], weights_dir: Path) -> str | None:
    """Judges from the plain config.json, so that choosing a backend imports nothing heavy."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    obstacles = {
        f"the model type {config.get('model_type')}": config.get("model_type") not in _DESCRIPTIONS,
        "heads other than a language model's": not (config.get("architectures") or ["CausalLM"])[0].endswith(
            "CausalLM"
        ),
        f"the activation {config.get('hidden_act')}": config.get("hidden_act", "silu") != "silu",
        f"the rotary scaling {rope_type}": rope_type not in ROPE_TYPES,
        "partly rotated heads": {**config, **rope}.get("partial_rotary_factor") not in (None, 1),
        "quantised checkpoints": config.get("quantization_config"),
        "a model with code of its own": "AutoModelForCausalLM" in config.get("auto_map", {}),
        "weights other than safetensors": not any(weights_dir.glob("model*.safetensors")),
    }
    return next((f"the native backend does not run {what}" for what, present in obstacles.items() if present), None)


def _llama(config: Any) -> Architecture:
    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_query_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_size=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        windows=(None,) * config.num_hidden_layers,
        norm_epsilon=config.rms_norm_eps,
        ties_embeddings=config.tie_word_embeddings,
    )


def _mistral(config: Any) -> Architecture:
    return replace(_llama(config), windows=(config.sliding_window,) * config.num_hidden_layers)


def _qwen2(config: Any) -> Architecture:
    windows = (config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types)
    return replace(_llama(config), windows=tuple(windows))


def _qwen3(config: Any) -> Architecture:
    return replace(_qwen2(config), norms_heads=True)


_DESCRIPTIONS: dict[str, Callable[[Any], Architecture]] = {
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
}
