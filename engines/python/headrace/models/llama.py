"""Llama. Other families take its layers, and name only what they change."""

from dataclasses import replace
from typing import Any

from headrace.layers.attention import Attention
from headrace.layers.layer import Layer
from headrace.layers.mlp import ACTIVATIONS, Activation, GatedMLP
from headrace.layers.model import Block, Model
from headrace.layers.moe import MixtureOfExperts, Routing
from headrace.layers.norm import RMSNorm
from headrace.layers.rope import Rope


def build(config: Any) -> Model:
    blocks = []
    for number in range(config.num_hidden_layers):
        blocks += pre_norm(config, number, attention(config, number), mlp(config, number))
    return decoder(config, blocks)


def attention(config: Any, number: int, **changes: Any) -> Attention:
    size = head_size(config)
    heads = config.num_attention_heads, config.num_key_value_heads, size
    rope = Rope(getattr(config, "rope_parameters", {}), size, size, config.max_position_embeddings)
    layer = Attention(f"model.layers.{number}.self_attn", config.hidden_size, *heads, rope, scale=size**-0.5)
    return replace(layer, **changes)


def mlp(config: Any, number: int, **changes: Any) -> GatedMLP:
    sizes = config.hidden_size, config.intermediate_size
    return GatedMLP(f"model.layers.{number}.mlp", *sizes, activation(config), **changes)


def experts(config: Any, name: str, size: int, routing: Routing, **changes: Any) -> MixtureOfExperts:
    """A mixture of MLPs like `mlp`'s, each of that intermediate size."""
    stack = GatedMLP(
        f"{name}.experts.{{}}", config.hidden_size, size, activation(config), num_experts=routing.num_experts
    )
    return MixtureOfExperts(name, config.hidden_size, routing, stack, **changes)


def pre_norm(config: Any, number: int, mixer: Layer, feed_forward: Layer, norm_offset: float = 0.0) -> list[Block]:
    return [
        Block(norm(config, f"layers.{number}.input_layernorm", norm_offset), mixer),
        Block(norm(config, f"layers.{number}.post_attention_layernorm", norm_offset), feed_forward),
    ]


def decoder(config: Any, blocks: list[Block], norm_offset: float = 0.0, **changes: Any) -> Model:
    return Model(config.vocab_size, blocks, norm(config, "norm", norm_offset), config.tie_word_embeddings, **changes)


def norm(config: Any, name: str, offset: float = 0.0) -> RMSNorm:
    return RMSNorm(f"model.{name}", config.hidden_size, config.rms_norm_eps, offset)


def qk_norms(config: Any, number: int, offset: float = 0.0) -> tuple[RMSNorm, RMSNorm]:
    prefix, options = f"model.layers.{number}.self_attn", (head_size(config), config.rms_norm_eps, offset)
    return RMSNorm(f"{prefix}.q_norm", *options), RMSNorm(f"{prefix}.k_norm", *options)


def window(config: Any, number: int) -> int | None:
    """For a family with a sliding window: in the layers that `layer_types` names, or else in all."""
    layer_types = getattr(config, "layer_types", None)
    is_full = layer_types and layer_types[number] != "sliding_attention"
    return None if is_full else getattr(config, "sliding_window", None)


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def activation(config: Any) -> Activation:
    return ACTIVATIONS[getattr(config, "hidden_activation", None) or config.hidden_act]
