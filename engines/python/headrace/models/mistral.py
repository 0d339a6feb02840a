"""Mistral, which may have a sliding window in every layer, and Mixtral, which has experts too."""

from typing import Any

from headrace.layers.model import Model
from headrace.layers.moe import MixtureOfExperts
from headrace.models import llama


def build(config: Any) -> Model:
    blocks, feed_forward = [], _experts if config.model_type == "mixtral" else llama.mlp
    for number in range(config.num_hidden_layers):
        attention = llama.attention(config, number, window=config.sliding_window)
        blocks += llama.pre_norm(config, number, attention, feed_forward(config, number))
    return llama.decoder(config, blocks)


def _experts(config: Any, number: int) -> MixtureOfExperts:
    sizes, counts = (
        (config.hidden_size, config.intermediate_size),
        (config.num_local_experts, config.num_experts_per_tok),
    )
    return MixtureOfExperts(f"model.layers.{number}.mlp", *sizes, llama.activation(config), *counts)
