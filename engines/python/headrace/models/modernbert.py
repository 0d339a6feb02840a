"""ModernBERT: a pre-norm encoder with RoPE, gated MLPs, and in most layers a window on both sides of a token."""

from typing import Any

from headrace.layers.attention import Attention
from headrace.layers.encoder import Classifier, Encoder, dense
from headrace.layers.mlp import ACTIVATIONS, GatedMLP
from headrace.layers.model import Block, Model
from headrace.layers.norm import LayerNorm
from headrace.layers.rope import Rope


def build(config: Any) -> Encoder:
    blocks, size, activation = [], config.hidden_size, ACTIVATIONS[config.hidden_activation]
    for number, kind in enumerate(config.layer_types):
        name = f"model.layers.{number}"
        norm = _norm(config, f"{name}.attn_norm") if number else _norm(config, "model.embeddings.norm", is_kept=True)
        blocks.append(Block(norm, _attention(config, f"{name}.attn", kind)))
        mlp = GatedMLP(f"{name}.mlp", size, config.intermediate_size, activation, ("Wi", "Wi", "Wo"))
        blocks.append(Block(_norm(config, f"{name}.mlp_norm"), mlp))
    norm = _norm(config, "model.final_norm", is_kept=True)
    head = dense("head.dense", size, size), ACTIVATIONS[config.classifier_activation], _norm(config, "head.norm")
    return Encoder(
        Model(config.vocab_size, blocks, norm, False, is_causal=False, has_lm_head=False),
        Classifier(
            "first" if config.classifier_pooling == "cls" else "mean",
            (*head, dense("classifier", config.num_labels, size)),
        ),
    )


def _attention(config: Any, name: str, kind: str) -> Attention:
    num_heads, size = config.num_attention_heads, config.hidden_size // config.num_attention_heads
    rope = Rope(config.rope_parameters[kind], size, size, config.max_position_embeddings)
    window, names = config.sliding_window + 1 if kind == "sliding_attention" else None, ("Wqkv", "Wqkv", "Wqkv", "Wo")
    return Attention(name, config.hidden_size, num_heads, num_heads, size, rope, size**-0.5, window, names=names)


def _norm(config: Any, name: str, is_kept: bool = False) -> LayerNorm:
    return LayerNorm(name, config.hidden_size, config.norm_eps, is_kept=is_kept, has_bias=config.norm_bias)
