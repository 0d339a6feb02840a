"""SmolLM3, in which some layers have no RoPE."""

from dataclasses import replace
from typing import Any

from headrace.layers.model import Model
from headrace.models import llama


def build(config: Any) -> Model:
    blocks = []
    for number in range(config.num_hidden_layers):
        attention = llama.attention(config, number, window=llama.window(config, number))
        if not config.no_rope_layers[number]:  # Despite the name, 1 means that the layer has RoPE.
            attention = replace(attention, rope=replace(attention.rope, rotary_size=0))
        blocks += llama.pre_norm(config, number, attention, llama.mlp(config, number))
    return llama.decoder(config, blocks)
