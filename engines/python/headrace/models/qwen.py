"""Qwen2, Qwen3, which adds a QK norm, and Qwen3's mixtures of experts."""

from typing import Any

from headrace.layers.layer import Layer
from headrace.layers.model import Model
from headrace.layers.moe import MixtureOfExperts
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
    is_dense = (number + 1) % getattr(config, "decoder_sparse_step", 1) or number in getattr(
        config, "mlp_only_layers", ()
    )
    if is_dense or not getattr(config, "num_experts", 0):
        return llama.mlp(config, number)
    return MixtureOfExperts(
        f"model.layers.{number}.mlp",
        config.hidden_size,
        config.moe_intermediate_size,
        llama.activation(config),
        config.num_experts,
        config.num_experts_per_tok,
        renormalises=getattr(config, "norm_topk_prob", True),
        shared_expert_size=getattr(config, "shared_expert_intermediate_size", 0),
    )
