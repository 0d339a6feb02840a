"""Gemma 4. The E sizes add per-layer embeddings and share KV caches, and one size has experts beside each MLP."""

from dataclasses import replace
from typing import Any

from headrace.layers.attention import Attention
from headrace.layers.layer import Layer
from headrace.layers.model import Block, Model
from headrace.layers.moe import ExpertsBesideMLP, Routing
from headrace.layers.norm import RMSNorm
from headrace.layers.per_layer_embedding import PerLayerEmbedding
from headrace.layers.weights import Table, Vector
from headrace.models import llama

_NORMS = ("input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm")


def build(config: Any) -> Model:
    blocks, embeddings = [], _per_layer_embeddings(config)
    for number in range(config.num_hidden_layers):
        norms = [llama.norm(config, f"layers.{number}.{name}") for name in (*_NORMS, "post_per_layer_input_norm")]
        blocks.append(Block(norms[0], _attention(config, number), post_norm=norms[1]))
        blocks.append(Block(norms[2], _feed_forward(config, number), post_norm=norms[3]))
        if embeddings:
            blocks.append(Block(None, embeddings[number], post_norm=norms[4]))
        blocks[-1] = replace(blocks[-1], gain=Vector.whole(f"model.layers.{number}.layer_scalar", 1))
    scales = {"embedding_scale": config.hidden_size**0.5, "logit_softcap": config.final_logit_softcapping}
    return llama.decoder(config, blocks, **scales)


def _attention(config: Any, number: int) -> Attention:
    own, kind = config.per_layer_config[number], config.layer_types[number]
    layer = llama.attention(own, number, window=llama.window(config, number), qk_norms=llama.qk_norms(own, number))
    layer = replace(
        layer, rope=replace(layer.rope, parameters=config.rope_parameters[kind]), scale=1, norms_values=True
    )
    if number >= (num_caching := _num_caching_layers(config)):
        source = max(earlier for earlier in range(num_caching) if config.layer_types[earlier] == kind)
        return replace(layer, kv_source=f"model.layers.{source}.self_attn")
    if config.attention_k_eq_v and kind == "full_attention":
        return replace(layer, names=("q_proj", "k_proj", "k_proj", "o_proj"))
    return layer


def _feed_forward(config: Any, number: int) -> Layer:
    mlp, name = llama.mlp(config, number), f"model.layers.{number}"
    if config.use_double_wide_mlp and number >= _num_caching_layers(config):
        mlp = replace(mlp, intermediate_size=2 * mlp.intermediate_size)
    if not getattr(config, "enable_moe_block", False):
        return mlp
    routing = Routing(config.num_experts, config.top_k_experts)
    scales = Vector.whole(f"{name}.router.per_expert_scale", config.num_experts)
    mixture = llama.experts(config, name, config.moe_intermediate_size, routing, router_name="router.proj")
    router_norm = replace(llama.norm(config, f"layers.{number}.router"), scale=config.hidden_size**-0.5)
    return ExpertsBesideMLP(
        name,
        config.hidden_size,
        mlp,
        llama.norm(config, f"layers.{number}.post_feedforward_layernorm_1"),
        replace(mixture, expert_scales=scales),
        replace(router_norm, weight_name="scale"),
        llama.norm(config, f"layers.{number}.pre_feedforward_layernorm_2"),
        llama.norm(config, f"layers.{number}.post_feedforward_layernorm_2"),
    )


def _per_layer_embeddings(config: Any) -> list[PerLayerEmbedding]:
    """A layer's input is (the projection's norm + the table's slice * sqrt(size)) / sqrt(2)."""
    if not (size := getattr(config, "hidden_size_per_layer_input", 0)):
        return []
    table = Table("model.embed_tokens_per_layer.weight", config.vocab_size, config.num_hidden_layers, size)
    norm = RMSNorm("model.per_layer_projection_norm", size, config.rms_norm_eps, scale=0.5**0.5)
    shared = (size / 2) ** 0.5, norm, llama.activation(config)
    numbers = range(config.num_hidden_layers)
    return [PerLayerEmbedding(f"model.layers.{n}", config.hidden_size, table, n, *shared) for n in numbers]


def _num_caching_layers(config: Any) -> int:
    return int(config.num_hidden_layers - config.num_kv_shared_layers)
