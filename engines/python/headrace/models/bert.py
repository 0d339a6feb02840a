"""BERT, and RoBERTa with its multilingual kin: post-norm encoders with learnt positions."""

from typing import Any

from headrace.layers.attention import Attention
from headrace.layers.encoder import Classifier, Encoder, dense, table
from headrace.layers.mlp import ACTIVATIONS, PlainMLP
from headrace.layers.model import Block, Model
from headrace.layers.norm import LayerNorm
from headrace.layers.rope import Rope

_ATTENTION_NAMES = ("self.query", "self.key", "self.value", "output.dense")


def build(config: Any) -> Encoder:
    size, is_bert = config.hidden_size, config.model_type == "bert"
    blocks, norm = [], _norm(config, "model.embeddings")
    for name in (f"model.encoder.layer.{number}" for number in range(config.num_hidden_layers)):
        blocks.append(Block(norm, _attention(config, f"{name}.attention")))  # Each norm follows the block before.
        blocks.append(Block(_norm(config, f"{name}.attention.output"), _mlp(config, name)))
        norm = _norm(config, f"{name}.output")
    first, last = ("model.pooler.dense", "classifier") if is_bert else ("classifier.dense", "classifier.out_proj")
    return Encoder(
        Model(config.vocab_size, blocks, norm, False, additions=(0,), is_causal=False, has_lm_head=False),
        Classifier("first", (dense(first, size, size), "tanh", dense(last, config.num_labels, size))),
        table("model.embeddings.position_embeddings", config.max_position_embeddings, size),
        table("model.embeddings.token_type_embeddings", config.type_vocab_size, size),
        padding_id=None if is_bert else config.pad_token_id,
    )


def _attention(config: Any, name: str) -> Attention:
    num_heads, size = config.num_attention_heads, config.hidden_size // config.num_attention_heads
    no_rope = Rope({}, size, 0, config.max_position_embeddings)
    return Attention(name, config.hidden_size, num_heads, num_heads, size, no_rope, size**-0.5, names=_ATTENTION_NAMES)


def _mlp(config: Any, name: str) -> PlainMLP:
    sizes = config.hidden_size, config.intermediate_size
    return PlainMLP(name, *sizes, ACTIVATIONS[config.hidden_act], ("intermediate.dense", "output.dense"))


def _norm(config: Any, name: str) -> LayerNorm:
    return LayerNorm(f"{name}.LayerNorm", config.hidden_size, config.layer_norm_eps, is_kept=True)
