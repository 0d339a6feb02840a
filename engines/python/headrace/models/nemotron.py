"""Nemotron 3 and Nemotron-H. Each layer is one block: Mamba-2, attention with no RoPE, an MLP, or experts."""

from dataclasses import replace
from typing import Any

from headrace.layers.layer import Layer
from headrace.layers.mamba import Mamba2
from headrace.layers.mlp import SquaredReluMLP
from headrace.layers.model import Block, Model
from headrace.layers.moe import MixtureOfExperts
from headrace.layers.norm import RMSNorm
from headrace.models import deepseek, llama


def build(config: Any) -> Model:
    def norm(name: str) -> RMSNorm:
        return RMSNorm(f"model.{name}", config.hidden_size, config.layer_norm_epsilon)

    blocks = [Block(norm(f"layers.{n}.norm"), _layer(config, n, kind)) for n, kind in enumerate(config.layer_types)]
    return Model(config.vocab_size, blocks, norm("norm_f"), config.tie_word_embeddings)


def _layer(config: Any, number: int, kind: str) -> Layer:
    name = f"model.layers.{number}.mixer"
    if kind == "full_attention":
        layer = llama.attention(config, number, name=name)
        return replace(layer, rope=replace(layer.rope, rotary_size=0))
    if kind == "mlp":
        return SquaredReluMLP(name, config.hidden_size, config.intermediate_size)
    return _experts(config, name) if kind == "moe" else _mamba(config, name)


def _mamba(config: Any, name: str) -> Mamba2:
    return Mamba2(
        name,
        config.hidden_size,
        config.mamba_num_heads,
        config.n_groups,
        config.mamba_head_dim,
        config.ssm_state_size,
        config.conv_kernel,
        config.use_conv_bias,
        tuple(config.time_step_limit),
        num_norm_groups=config.n_groups,
        epsilon=config.layer_norm_epsilon,
    )


def _experts(config: Any, name: str) -> MixtureOfExperts:
    sizes = config.moe_latent_size or config.hidden_size, config.moe_intermediate_size
    experts = SquaredReluMLP(f"{name}.experts.{{}}", *sizes, num_experts=config.n_routed_experts)
    shared = SquaredReluMLP(f"{name}.shared_experts", config.hidden_size, config.moe_shared_expert_intermediate_size)
    return deepseek.mixture(config, name, experts, shared)
