"""Gemma 2 and 3: a norm on both sides of each layer, and sliding windows in most."""

from dataclasses import replace
from typing import Any

from headrace.layers.attention import Attention
from headrace.layers.model import Block, Model
from headrace.models import llama

_NORMS = ("input", "post_attention", "pre_feedforward", "post_feedforward")


def build(config: Any) -> Model:
    blocks = []
    for number in range(config.num_hidden_layers):
        norms = [llama.norm(config, f"layers.{number}.{name}_layernorm", offset=1) for name in _NORMS]
        blocks.append(Block(norms[0], _attention(config, number), post_norm=norms[1]))
        blocks.append(Block(norms[2], llama.mlp(config, number), post_norm=norms[3]))
    scales = {"embedding_scale": config.hidden_size**0.5, "logit_softcap": config.final_logit_softcapping}
    return llama.decoder(config, blocks, norm_offset=1, **scales)


def _attention(config: Any, number: int) -> Attention:
    scale = config.query_pre_attn_scalar**-0.5
    layer = llama.attention(config, number, window=llama.window(config, number), scale=scale)
    if config.model_type == "gemma2":
        return replace(layer, softcap=config.attn_logit_softcapping)
    rope = replace(layer.rope, parameters=config.rope_parameters[config.layer_types[number]])
    return replace(layer, rope=rope, qk_norms=llama.qk_norms(config, number, offset=1))
