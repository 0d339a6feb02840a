"""Describes the decoders that the native backend runs, apart from any device."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
ACTIVATIONS = {"silu": (1.0, 0.0), "gelu_pytorch_tanh": (_GELU_SLOPE, 0.044715 * _GELU_SLOPE)}
"""Each is x * sigmoid(slope * x + cube * x**3)."""


@dataclass(frozen=True, slots=True)
class Experts:
    """Feed-forward layers of which a router picks a few for each token."""

    count: int
    num_active: int
    size: int
    layers: tuple[int, ...]
    renormalises: bool = True  # The shares of those that are picked add up to one.
    block: str = "mlp"
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True, slots=True)
class Architecture:
    """A pre-norm decoder with rotary attention and a gated feed-forward layer. The defaults are Llama's."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_query_heads: int
    num_kv_heads: int
    head_size: int
    windows: tuple[int | None, ...]  # For each layer, how many positions a query sees. None is all.
    ropes: tuple[Mapping[str, Any] | None, ...]  # For each layer, its `rope_parameters`. None turns nothing.
    norm_epsilon: float
    ties_embeddings: bool
    score_scale: float
    activation: tuple[float, float] = ACTIVATIONS["silu"]
    norms_heads: bool = False
    norms_results: bool = False  # Each block's result is normalised too, under Gemma's names.
    gain_offset: float = 0.0  # Added to every norm's stored gain.
    embedding_scale: float = 1.0
    result_scale: float = 1.0  # Of what each block adds to the residual stream.
    logit_scale: float = 1.0
    score_cap: float | None = None  # x becomes cap * tanh(x / cap).
    logit_cap: float | None = None
    fuses_projections: bool = False  # They are stored as qkv_proj and gate_up_proj.
    experts: Experts | None = None

    @property
    def num_weights(self) -> int:
        attention = 2 * (self.num_query_heads + self.num_kv_heads) * self.head_size
        mixtures = map(self.experts_in, range(len(self.windows)))
        layers = sum(attention + 3 * (each.count * each.size if each else self.intermediate_size) for each in mixtures)
        return self.hidden_size * (layers + self.vocab_size * (1 if self.ties_embeddings else 2))

    def experts_in(self, layer: int) -> Experts | None:
        return self.experts if self.experts and layer in self.experts.layers else None


def describe(config: Any) -> Architecture:
    """`config` is a `transformers` configuration of a supported type."""
    return DESCRIPTIONS[config.model_type](config)


def _llama(config: Any) -> Architecture:
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_query_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_size=head_size,
        windows=(None,) * config.num_hidden_layers,
        ropes=(config.rope_parameters,) * config.num_hidden_layers,
        norm_epsilon=config.rms_norm_eps,
        ties_embeddings=config.tie_word_embeddings,
        score_scale=head_size**-0.5,
        activation=ACTIVATIONS[getattr(config, "hidden_activation", None) or config.hidden_act],
    )


def _mistral(config: Any) -> Architecture:
    return replace(_llama(config), windows=(config.sliding_window,) * config.num_hidden_layers)


def _qwen2(config: Any) -> Architecture:
    windows = (config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types)
    return replace(_llama(config), windows=tuple(windows))


def _qwen3(config: Any) -> Architecture:
    return replace(_qwen2(config), norms_heads=True)


def _phi3(config: Any) -> Architecture:
    return replace(_mistral(config), fuses_projections=True)


def _smollm3(config: Any) -> Architecture:
    ropes = (config.rope_parameters if turns else None for turns in config.no_rope_layers)
    return replace(_qwen2(config), ropes=tuple(ropes)[: config.num_hidden_layers])


def _granite(config: Any) -> Architecture:
    return replace(
        _llama(config),
        embedding_scale=config.embedding_multiplier,
        score_scale=config.attention_multiplier,
        result_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


def _gemma2(config: Any) -> Architecture:
    return replace(
        _qwen2(config),
        norms_results=True,
        gain_offset=1.0,
        embedding_scale=config.hidden_size**0.5,
        score_scale=config.query_pre_attn_scalar**-0.5,
        score_cap=config.attn_logit_softcapping,
        logit_cap=config.final_logit_softcapping,
    )


def _gemma3(config: Any) -> Architecture:
    ropes = tuple(config.rope_parameters[kind] for kind in config.layer_types)
    return replace(_gemma2(config), ropes=ropes, norms_heads=True, score_cap=None)


def _mixtral(config: Any) -> Architecture:
    sizes = config.num_local_experts, config.num_experts_per_tok, config.intermediate_size
    experts = Experts(
        *sizes, tuple(range(config.num_hidden_layers)), block="block_sparse_moe", names=("w1", "w3", "w2")
    )
    return replace(_mistral(config), experts=experts)


def _qwen3_moe(config: Any) -> Architecture:
    step, sizes = config.decoder_sparse_step, (config.num_experts_per_tok, config.moe_intermediate_size)
    layers = tuple(n for n in range(step - 1, config.num_hidden_layers, step) if n not in config.mlp_only_layers)
    experts = Experts(config.num_experts, *sizes, layers, config.norm_topk_prob)
    return replace(_mistral(config), norms_heads=True, experts=experts if experts.count else None)


DESCRIPTIONS: dict[str, Callable[[Any], Architecture]] = {
    "llama": _llama,
    "mistral": _mistral,
    "mixtral": _mixtral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3_moe": _qwen3_moe,
    "phi3": _phi3,
    "smollm3": _smollm3,
    "granite": _granite,
    "gemma2": _gemma2,
    "gemma3_text": _gemma3,
    "gemma3": _gemma3,  # Its text alone.
}
