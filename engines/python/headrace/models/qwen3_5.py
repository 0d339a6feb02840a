"""Qwen3.5 and Qwen3-Next: gated delta nets, with gated attention in every fourth layer. Dense, or with experts."""

from typing import Any

from headrace.layers.attention import Attention
from headrace.layers.delta_net import GatedDeltaNet
from headrace.layers.model import Model
from headrace.models import llama, qwen


def build(config: Any) -> Model:
    blocks = []
    for number, kind in enumerate(config.layer_types):
        mixer = _delta_net(config, number) if kind == "linear_attention" else _attention(config, number)
        blocks += llama.pre_norm(config, number, mixer, qwen.feed_forward(config, number), norm_offset=1)
    return llama.decoder(config, blocks, norm_offset=1)


def _attention(config: Any, number: int) -> Attention:
    rope, qk_norms = llama.attention(config, number).rope.partial(), llama.qk_norms(config, number, offset=1)
    layer = llama.attention(config, number, rope=rope, qk_norms=qk_norms, has_output_gate=True)
    return qwen.with_mrope(layer, (11, 11, 10))


def _delta_net(config: Any, number: int) -> GatedDeltaNet:
    return GatedDeltaNet(
        f"model.layers.{number}.linear_attn",
        config.hidden_size,
        config.linear_num_key_heads,
        config.linear_num_value_heads,
        config.linear_key_head_dim,
        config.linear_value_head_dim,
        config.linear_conv_kernel_dim,
        config.rms_norm_eps,
        is_fused=config.model_type == "qwen3_next",
    )
