"""Granite 3, which is Llama with four multipliers, and Granite 4, which adds Mamba-2 layers and experts."""

from dataclasses import replace
from typing import Any

from headrace.layers.layer import Layer
from headrace.layers.mamba import Mamba2
from headrace.layers.mlp import GatedMLP
from headrace.layers.model import Model
from headrace.layers.moe import MixtureOfExperts, Routing
from headrace.models import llama

_MLP_NAMES = ("input_linear", "input_linear", "output_linear")


def build(config: Any) -> Model:
    blocks = []
    for number in range(config.num_hidden_layers):
        blocks += llama.pre_norm(config, number, _mixer(config, number), _feed_forward(config, number))
    blocks = [replace(block, scale=config.residual_multiplier) for block in blocks]
    model = llama.decoder(config, blocks, embedding_scale=config.embedding_multiplier)
    return replace(model, norm=replace(model.norm, scale=1 / config.logits_scaling))


def _mixer(config: Any, number: int) -> Layer:
    if config.model_type == "granite" or config.layer_types[number] != "linear_attention":
        layer = llama.attention(config, number, scale=config.attention_multiplier)
        has_rope = config.model_type == "granite" or config.position_embedding_type == "rope"
        return layer if has_rope else replace(layer, rope=replace(layer.rope, rotary_size=0))
    return Mamba2(
        f"model.layers.{number}.mamba",
        config.hidden_size,
        config.mamba_n_heads,
        config.mamba_n_groups,
        config.mamba_d_head,
        config.mamba_d_state,
        config.mamba_d_conv,
        config.mamba_conv_bias,
        tuple(config.time_step_limit),
        num_norm_groups=1,
        epsilon=config.rms_norm_eps,
    )


def _feed_forward(config: Any, number: int) -> Layer:
    if config.model_type == "granite":
        return llama.mlp(config, number)
    name, width = f"model.layers.{number}", config.hidden_size
    shared = GatedMLP(
        f"{name}.shared_mlp", width, config.shared_intermediate_size, llama.activation(config), _MLP_NAMES
    )
    if not (count := config.num_local_experts):
        return shared
    experts = replace(shared, name=f"{name}.mlp.{{}}", intermediate_size=config.intermediate_size, num_experts=count)
    routing = Routing(count, config.num_experts_per_tok)
    return MixtureOfExperts(f"{name}.mlp", width, routing, experts, shared, router_name="router.layer")
