"""Finds an architecture's tensors in a checkpoint."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.backends.checkpoint import Checkpoint
from headrace.backends.native.architecture import Architecture
from headrace.backends.native.shard import Shard, shard_of
from headrace.kernels.bfloat16 import to_float32

_ALL = slice(None)


@dataclass(frozen=True, slots=True)
class Projection:
    weight: NDArray[Any]  # [outputs, inputs], as stored.
    bias: NDArray[np.float32]  # Zeros if the model has none.


@dataclass(frozen=True, slots=True)
class Layer:
    attention_gain: NDArray[Any]
    query: Projection
    key: Projection
    value: Projection
    head_gains: NDArray[np.float32] | None  # [2, head_size]: for queries, then for keys.
    output: Projection
    feed_forward_gain: NDArray[Any]
    gate: Projection
    up: Projection
    down: Projection


class Weights:
    """Maps one shard's part on demand and keeps nothing, so that a loader holds only the layers it is working on."""

    def __init__(self, checkpoint: Checkpoint, architecture: Architecture, shard: Shard | None = None) -> None:
        self._checkpoint = checkpoint
        self._shape = architecture
        self.shard = shard or shard_of(architecture)

    def embedding(self) -> NDArray[Any]:
        return self._by_token("model.embed_tokens.weight")

    def head(self) -> NDArray[Any] | None:
        """None if the embedding serves as the head."""
        return None if self._shape.ties_embeddings else self._by_token("lm_head.weight")

    def final_gain(self) -> NDArray[Any]:
        return self._floats("model.norm.weight", self._shape.hidden_size)

    def layer(self, number: int) -> Layer:
        shape, shard, prefix = self._shape, self.shard, f"model.layers.{number}."
        hidden, inner = shape.hidden_size, shape.intermediate_size
        queries, keys = shape.num_query_heads * shape.head_size, shape.num_kv_heads * shape.head_size

        def gain(name: str, size: int) -> NDArray[np.float32]:
            return self._floats(f"{prefix}{name}.weight", size)

        def projection(name: str, outputs: int, inputs: int, rows: slice = _ALL, columns: slice = _ALL) -> Projection:
            bias_name = f"{prefix}{name}.bias"
            has_bias = bias_name in self._checkpoint and (columns is _ALL or not shard.rank)  # Once in the ranks' sum.
            bias = self._floats(bias_name, outputs) if has_bias else np.zeros(outputs, np.float32)
            weight = self._checkpoint.read(f"{prefix}{name}.weight", outputs, inputs)
            return Projection(weight[rows, columns], bias[rows])

        head_names = ("self_attn.q_norm", "self_attn.k_norm")
        return Layer(
            attention_gain=gain("input_layernorm", hidden),
            query=projection("self_attn.q_proj", queries, hidden, shard.queries),
            key=projection("self_attn.k_proj", keys, hidden, shard.keys),
            value=projection("self_attn.v_proj", keys, hidden, shard.keys),
            head_gains=np.stack([gain(name, shape.head_size) for name in head_names]) if shape.norms_heads else None,
            output=projection("self_attn.o_proj", hidden, queries, columns=shard.queries),
            feed_forward_gain=gain("post_attention_layernorm", hidden),
            gate=projection("mlp.gate_proj", inner, hidden, shard.inner),
            up=projection("mlp.up_proj", inner, hidden, shard.inner),
            down=projection("mlp.down_proj", hidden, inner, columns=shard.inner),
        )

    def _by_token(self, name: str) -> NDArray[Any]:
        return self._checkpoint.read(name, self._shape.vocab_size, self._shape.hidden_size)[self.shard.vocabulary]

    def _floats(self, name: str, size: int) -> NDArray[np.float32]:
        return to_float32(self._checkpoint.read(name, size)).copy()  # A view would keep the file mapped.
