"""DeepSeek V3 and GLM-4.7-Flash: latent attention, and experts behind a sigmoid router."""

import math
from dataclasses import replace
from typing import Any

from headrace.layers.latent_attention import LatentAttention
from headrace.layers.layer import Layer
from headrace.layers.mlp import MLP
from headrace.layers.model import Model
from headrace.layers.moe import MixtureOfExperts, Routing
from headrace.layers.rope import Rope
from headrace.layers.weights import Vector
from headrace.models import llama


def build(config: Any) -> Model:
    blocks = []
    for number in range(config.num_hidden_layers):
        blocks += llama.pre_norm(config, number, _attention(config, number), _feed_forward(config, number))
    return llama.decoder(config, blocks)


def mixture(config: Any, name: str, experts: MLP, shared: MLP | None) -> MixtureOfExperts:
    counts, groups = (config.n_routed_experts, config.num_experts_per_tok), (config.n_group, config.topk_group)
    routing = Routing(*counts, config.norm_topk_prob, True, config.routed_scaling_factor, *groups)
    bias = Vector.whole(f"{name}.gate.e_score_correction_bias", config.n_routed_experts)
    return MixtureOfExperts(name, config.hidden_size, routing, experts, shared, choice_bias=bias)


def _attention(config: Any, number: int) -> LatentAttention:
    rope, size = config.rope_parameters, config.kv_lora_rank + config.qk_rope_head_dim
    scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
        scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(max(1, rope["factor"]))) ** 2
    return LatentAttention(
        f"model.layers.{number}.self_attn",
        config.hidden_size,
        config.num_attention_heads,
        num_kv_heads=1,
        head_size=size,
        rope=Rope(rope, size, config.qk_rope_head_dim, config.max_position_embeddings),
        scale=scale,
        query_rank=config.q_lora_rank,
        content_size=config.qk_nope_head_dim,
        value_size=config.v_head_dim,
        is_interleaved=config.rope_interleave,
    )


def _feed_forward(config: Any, number: int) -> Layer:
    mlp, kinds, size = llama.mlp(config, number), getattr(config, "mlp_layer_types", None), config.moe_intermediate_size
    if kinds[number] == "dense" if kinds else number < config.first_k_dense_replace:
        return mlp
    experts = replace(mlp, name=f"{mlp.name}.experts.{{}}", intermediate_size=size, num_experts=config.n_routed_experts)
    shared = replace(mlp, name=f"{mlp.name}.shared_experts", intermediate_size=size * config.n_shared_experts)
    return mixture(config, mlp.name, experts, shared if config.n_shared_experts else None)
