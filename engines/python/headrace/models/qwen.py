"""Qwen2, Qwen3, which adds a QK norm, Qwen3's mixtures of experts, and Qwen3-VL's text model."""

from dataclasses import replace
from typing import Any

from headrace.layers.layer import Layer
from headrace.layers.model import Model
from headrace.layers.moe import Routing
from headrace.models import llama


def build(config: Any) -> Model:
    blocks = []
    for number in range(config.num_hidden_layers):
        qk_norms = None if config.model_type == "qwen2" else llama.qk_norms(config, number)
        attention = llama.attention(config, number, window=llama.window(config, number), qk_norms=qk_norms)
        blocks += llama.pre_norm(config, number, attention, feed_forward(config, number))
    return llama.decoder(config, blocks)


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
