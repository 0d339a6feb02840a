"""Finds an architecture's tensors in a checkpoint."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.backends.checkpoint import Checkpoint
from headrace.backends.native.architecture import Architecture, Experts
from headrace.backends.native.quantized import read_int4
from headrace.backends.native.shard import Shard, shard_of
from headrace.kernels.bfloat16 import to_float32
from headrace.kernels.int4 import Weight, as_floats

_ALL = slice(None)
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_QKV = ("q_proj", "k_proj", "v_proj")


class Projection(NamedTuple):
    weight: Weight  # As stored.
    bias: NDArray[np.float32]  # Zeros if the model has none.

    def outputs(self, rows: slice) -> "Projection":
        return Projection(self.weight[rows, _ALL], self.bias[rows])


class FeedForward(NamedTuple):
    gate: Projection
    up: Projection
    down: Projection


class Gains(NamedTuple):
    """Of one layer's norms."""

    attention: Any
    heads: Any  # [2, head_size]: for queries, then for keys. This and the results' may be None.
    attention_result: Any
    feed_forward: Any
    feed_forward_result: Any


@dataclass(frozen=True, slots=True)
class Layer:
    gains: Gains
    qkv: list[Projection]
    output: Projection
    router: NDArray[np.float32] | None
    feed_forwards: Iterator[FeedForward]  # One, or each expert.


class Weights:
    """Maps one shard's part on demand and keeps nothing, so that a loader holds only the layers it is working on."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        architecture: Architecture,
        quantization: Mapping[str, Any] | None,
        shard: Shard | None = None,
    ) -> None:
        self._checkpoint = checkpoint
        self._shape = architecture
        self.quantization = quantization
        self.shard = shard or shard_of(architecture)

    @property
    def dtype(self) -> np.dtype[Any]:
        """In which the floats are stored."""
        return (self.embedding() if self.quantization else np.asarray(self.layer(0).output.weight)).dtype

    def embedding(self) -> NDArray[Any]:
        is_missing = self._shape.ties_embeddings and _EMBEDDING not in self._checkpoint and _HEAD in self._checkpoint
        name = _HEAD if is_missing else _EMBEDDING
        return self._checkpoint.read(name, self._shape.vocab_size, self._shape.hidden_size)[self.shard.vocabulary]

    def head(self) -> Weight | None:
        """None if the embedding serves as the head. As in `transformers`, a stored one that differs is used."""
        sizes, part = (self._shape.vocab_size, self._shape.hidden_size), self.shard.vocabulary
        if self._shape.ties_embeddings and (
            _HEAD not in self._checkpoint
            or all(map(np.array_equal, self._checkpoint.read(_HEAD, *sizes)[part], self.embedding()))
        ):
            return None
        return self._weight("lm_head", *sizes)[part, _ALL]

    def final_gain(self) -> NDArray[np.float32]:
        return self._gain("model.norm", self._shape.hidden_size) * np.float32(self._shape.logit_scale)

    def layer(self, number: int) -> Layer:
        shape, shard, prefix = self._shape, self.shard, f"model.layers.{number}."
        queries, keys = shape.num_query_heads * shape.head_size, shape.num_kv_heads * shape.head_size
        qkv = self._from_hidden(f"{prefix}self_attn.", dict(zip(_QKV, (queries, keys, keys), strict=True)), "qkv_proj")
        feed_forwards: Iterator[FeedForward]
        if experts := shape.experts_in(number):
            block = prefix + ("mlp" if f"{prefix}mlp.gate.weight" in self._checkpoint else experts.block)
            router = as_floats(self._weight(f"{block}.gate", experts.count, shape.hidden_size))
            feed_forwards = (self._expert(f"{block}.experts.", experts, each) for each in range(experts.count))
        else:
            router, feed_forwards = None, iter([self._feed_forward(f"{prefix}mlp.")])
        return Layer(
            self._gains(prefix),
            [each.outputs(rows) for each, rows in zip(qkv, (shard.queries, shard.keys, shard.keys), strict=True)],
            self._to_hidden(f"{prefix}self_attn.o_proj", queries, shard.queries),
            router,
            feed_forwards,
        )

    def _gains(self, prefix: str) -> Gains:
        shape, heads = self._shape, None
        if shape.norms_heads:
            heads = np.stack([self._gain(f"{prefix}self_attn.{each}_norm", shape.head_size) for each in "qk"])
        names = ["input", None, "post_attention", None]
        if shape.norms_results:
            names = ["input", "post_attention", "pre_feedforward", "post_feedforward"]
        first, *rest = (each and self._gain(f"{prefix}{each}_layernorm", shape.hidden_size) for each in names)
        return Gains(first, heads, *rest)

    def _feed_forward(self, prefix: str, experts: Experts | None = None) -> FeedForward:
        size, part = (experts.size, self.shard.expert) if experts else (self._shape.intermediate_size, self.shard.inner)
        *firsts, down = experts.names if experts else ("gate_proj", "up_proj", "down_proj")
        gate, up = self._from_hidden(prefix, dict.fromkeys(firsts, size), "gate_up_proj")
        return FeedForward(gate.outputs(part), up.outputs(part), self._to_hidden(prefix + down, size, part))

    def _expert(self, prefix: str, experts: Experts, number: int) -> FeedForward:
        if f"{prefix}down_proj" not in self._checkpoint:
            return self._feed_forward(f"{prefix}{number}.", experts)
        hidden, part = self._shape.hidden_size, self.shard.expert  # `transformers` 5 may save them stacked.
        both = self._checkpoint.read(f"{prefix}gate_up_proj", experts.count, 2 * experts.size, hidden)[number]
        down = self._checkpoint.read(f"{prefix}down_proj", experts.count, hidden, experts.size)[number]
        weights = both[: experts.size][part], both[experts.size :][part], down[:, part]
        return FeedForward(*(Projection(each, np.zeros(len(each), np.float32)) for each in weights))

    def _from_hidden(self, prefix: str, sizes: dict[str, int], fused_name: str) -> list[Projection]:
        if not self._shape.fuses_projections:
            return [self._projection(prefix + name, size, self._shape.hidden_size) for name, size in sizes.items()]
        fused = self._projection(prefix + fused_name, sum(sizes.values()), self._shape.hidden_size)
        return [fused.outputs(slice(*each)) for each in pairwise(accumulate(sizes.values(), initial=0))]

    def _to_hidden(self, name: str, inputs: int, part: slice) -> Projection:
        weight, bias = self._projection(name, self._shape.hidden_size, inputs)
        return Projection(weight[_ALL, part], np.zeros_like(bias) if self.shard.rank else bias)  # Once in their sum.

    def _projection(self, name: str, outputs: int, inputs: int) -> Projection:
        has_bias = f"{name}.bias" in self._checkpoint
        bias = self._floats(f"{name}.bias", outputs) if has_bias else np.zeros(outputs, np.float32)
        return Projection(self._weight(name, outputs, inputs), bias)

    def _weight(self, name: str, outputs: int, inputs: int) -> Weight:
        if self.quantization and f"{name}.qweight" in self._checkpoint:
            return read_int4(self._checkpoint, name, outputs, inputs, self.quantization)
        return self._checkpoint.read(f"{name}.weight", outputs, inputs)

    def _gain(self, name: str, size: int) -> NDArray[np.float32]:
        return self._floats(f"{name}.weight", size) + np.float32(self._shape.gain_offset)

    def _floats(self, name: str, *shape: int) -> NDArray[np.float32]:
        return to_float32(self._checkpoint.read(name, *shape)).copy()  # A view would keep the file mapped.
