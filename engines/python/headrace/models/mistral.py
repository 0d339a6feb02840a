"""Mistral, which may have sliding windows; Ministral 3, whose queries grow with position; and Mixtral, with experts."""

from typing import Any

from headrace.layers.attention import QueryGrowth
from headrace.layers.layer import Layer
from headrace.layers.model import Model
from headrace.layers.moe import Routing
from headrace.models import llama


def build(config: Any) -> Model:
    blocks, rope, growth = [], config.rope_parameters, None
    if config.model_type == "ministral3":
        growth = QueryGrowth(rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"])
    for number in range(config.num_hidden_layers):
        window = llama.window(config, number) if config.model_type == "ministral" else config.sliding_window
        attention = llama.attention(config, number, window=window, query_growth=growth)
        blocks += llama.pre_norm(config, number, attention, _feed_forward(config, number))
    return llama.decoder(config, blocks)


def _feed_forward(config: Any, number: int) -> Layer:
    if config.model_type != "mixtral":
        return llama.mlp(config, number)
    routing = Routing(config.num_local_experts, config.num_experts_per_tok)
    return llama.experts(config, f"model.layers.{number}.mlp", config.intermediate_size, routing)
