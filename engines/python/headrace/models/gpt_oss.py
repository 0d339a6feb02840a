"""gpt-oss: attention sinks, a short window in every other layer, and experts with biases and a clamped SwiGLU."""

from typing import Any

from headrace.layers.mlp import FUSED_NAMES, Activation, GatedMLP
from headrace.layers.model import Model
from headrace.layers.moe import MixtureOfExperts, Routing
from headrace.models import llama


def build(config: Any) -> Model:
    blocks = []
    for number in range(config.num_hidden_layers):
        attention = llama.attention(config, number, window=llama.window(config, number), has_sinks=True)
        blocks += llama.pre_norm(config, number, attention, _experts(config, f"model.layers.{number}.mlp"))
    return llama.decoder(config, blocks)


def _experts(config: Any, name: str) -> MixtureOfExperts:
    experts = GatedMLP(
        f"{name}.experts.{{}}",
        config.hidden_size,
        config.intermediate_size,
        Activation(config.swiglu_alpha, 0.0, limit=config.swiglu_limit, up_offset=1.0),
        names=FUSED_NAMES,
        is_interleaved=True,
        num_experts=config.num_local_experts,
    )
    routing = Routing(config.num_local_experts, config.num_experts_per_tok)
    return MixtureOfExperts(name, config.hidden_size, routing, experts, router_name="router")
