"""Granite 3: Llama with four multipliers."""

from dataclasses import replace
from typing import Any

from headrace.layers.model import Model
from headrace.models import llama


def build(config: Any) -> Model:
    blocks = []
    for number in range(config.num_hidden_layers):
        attention = llama.attention(config, number, scale=config.attention_multiplier)
        blocks += llama.pre_norm(config, number, attention, llama.mlp(config, number))
    blocks = [replace(block, scale=config.residual_multiplier) for block in blocks]
    model = llama.decoder(config, blocks, embedding_scale=config.embedding_multiplier)
    return replace(model, norm=replace(model.norm, scale=1 / config.logits_scaling))
