"""Phi-3 and Phi-4-mini, whose checkpoints have fused projections."""

from typing import Any

from headrace.layers.mlp import FUSED_NAMES
from headrace.layers.model import Model
from headrace.models import llama

_NAMES = ("qkv_proj", "qkv_proj", "qkv_proj", "o_proj")


def build(config: Any) -> Model:
    blocks = []
    for number in range(config.num_hidden_layers):
        rope = llama.attention(config, number).rope.partial()
        attention = llama.attention(config, number, rope=rope, window=config.sliding_window, names=_NAMES)
        blocks += llama.pre_norm(config, number, attention, llama.mlp(config, number, names=FUSED_NAMES))
    return llama.decoder(config, blocks)
