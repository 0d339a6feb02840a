"""LFM2: gated short convolutions, with attention in a few layers. Dense, or with experts."""

from typing import Any

from headrace.layers.convolution import GatedConvolution
from headrace.layers.layer import Layer
from headrace.layers.mlp import ACTIVATIONS, GatedMLP
from headrace.layers.model import Block, Model
from headrace.layers.moe import MixtureOfExperts, Routing
from headrace.layers.norm import RMSNorm
from headrace.layers.weights import Vector
from headrace.models import llama

_SILU = ACTIVATIONS["silu"]


def build(config: Any) -> Model:
    def norm(name: str) -> RMSNorm:
        return RMSNorm(f"model.{name}", config.hidden_size, config.norm_eps)

    blocks = []
    for number in range(config.num_hidden_layers):
        blocks.append(Block(norm(f"layers.{number}.operator_norm"), _mixer(config, number)))
        blocks.append(Block(norm(f"layers.{number}.ffn_norm"), _feed_forward(config, number)))
    return Model(config.vocab_size, blocks, norm("embedding_norm"), config.tie_word_embeddings)


def _mixer(config: Any, number: int) -> Layer:
    name = f"model.layers.{number}"
    if config.layer_types[number] == "conv":
        return GatedConvolution(f"{name}.conv", config.hidden_size, config.conv_L_cache, config.conv_bias)
    norms = (RMSNorm(f"{name}.self_attn.{side}_layernorm", llama.head_size(config), config.norm_eps) for side in "qk")
    return llama.attention(config, number, qk_norms=tuple(norms), names=("q_proj", "k_proj", "v_proj", "out_proj"))


def _feed_forward(config: Any, number: int) -> Layer:
    name, width = f"model.layers.{number}.feed_forward", config.hidden_size
    if config.model_type == "lfm2" or number < config.num_dense_layers:
        return GatedMLP(name, width, _dense_size(config), _SILU, names=("w1", "w3", "w2"))
    count = config.num_experts
    routing = Routing(count, config.num_experts_per_tok, config.norm_topk_prob, True, config.routed_scaling_factor)
    experts = GatedMLP(f"{name}.experts.{{}}", width, config.moe_intermediate_size, _SILU, num_experts=count)
    bias = Vector.whole(f"{name}.expert_bias", count) if config.use_expert_bias else None
    return MixtureOfExperts(name, width, routing, experts, choice_bias=bias)


def _dense_size(config: Any) -> int:
    if config.model_type != "lfm2" or not config.block_auto_adjust_ff_dim:
        return int(config.intermediate_size)
    size, multiple = int(2 * config.intermediate_size / 3), int(config.block_multiple_of)
    factor = config.block_ffn_dim_multiplier
    return size if factor is None else -(-int(factor * size) // multiple) * multiple
