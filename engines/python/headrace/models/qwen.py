"""Qwen2, Qwen3, which adds a QK norm, Qwen3's mixtures of experts, and Qwen3-VL's text model."""

from dataclasses import replace
from typing import Any

from headrace.layers.attention import Attention
from headrace.layers.layer import Layer
from headrace.layers.model import Model
from headrace.layers.moe import Routing
from headrace.models import llama

WITH_DEEPSTACK = ("qwen3_vl", "qwen3_vl_moe")


def build(config: Any) -> Model:
    blocks = []
    for number in range(config.num_hidden_layers):
        qk_norms = None if config.model_type == "qwen2" else llama.qk_norms(config, number)
        attention = llama.attention(config, number, window=llama.window(config, number), qk_norms=qk_norms)
        attention = with_mrope(attention, (24, 20, 20)) if "_vl_" in config.model_type else attention
        blocks += llama.pre_norm(config, number, attention, feed_forward(config, number))
    return llama.decoder(config, blocks)


def with_mrope(layer: Attention, default_sections: tuple[int, ...]) -> Attention:
    """An image's tokens have a time, a row and a column as their positions. For text the three are equal."""
    sections = tuple(layer.rope.parameters.get("mrope_section", default_sections))
    return replace(layer, rope=replace(layer.rope, sections=sections))


def with_deepstack(model: Model, vision_config: Any) -> Model:
    """Features from inside the vision tower are added to an image's tokens after each of the first layers."""
    return replace(model, additions=tuple(2 * (n + 1) for n in range(len(vision_config.deepstack_visual_indexes))))


def feed_forward(config: Any, number: int) -> Layer:
    """Experts, except in a dense model, and in the layers that the config leaves dense."""
    is_between = (number + 1) % getattr(config, "decoder_sparse_step", 1)
    if is_between or number in getattr(config, "mlp_only_layers", ()) or not getattr(config, "num_experts", 0):
        return llama.mlp(config, number)
    routing = Routing(config.num_experts, config.num_experts_per_tok, getattr(config, "norm_topk_prob", True))
    layer = llama.experts(config, f"model.layers.{number}.mlp", config.moe_intermediate_size, routing)
    if not (size := getattr(config, "shared_expert_intermediate_size", 0)):
        return layer
    shared = replace(layer.experts, name=f"{layer.name}.shared_expert", intermediate_size=size, num_experts=0)
    return replace(layer, shared_expert=shared, has_shared_gate=True)
