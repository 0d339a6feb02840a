"""Grouped-query attention. It is causal, except where a Chunk lets its tokens see later ones."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from headrace.layers.cache import KeysAndValues
from headrace.layers.layer import Layer
from headrace.layers.norm import RMSNorm
from headrace.layers.ops import Ops, Rows
from headrace.layers.rope import Rope
from headrace.layers.weights import Linear, Part, Vector, Weights, head_rows


class QueryGrowth(NamedTuple):
    """A query is multiplied by 1 + rate * log(1 + position // period)."""

    rate: float
    period: int


@dataclass(frozen=True, eq=False)
class Attention(Layer):
    num_heads: int
    num_kv_heads: int
    head_size: int
    rope: Rope
    scale: float  # Of the scores.
    window: int | None = None  # How many positions a query sees, with its own.
    softcap: float | None = None  # A score x becomes softcap * tanh(x / softcap).
    qk_norms: tuple[RMSNorm, RMSNorm] | None = None  # Over each head.
    has_output_gate: bool = False  # Each head of q_proj is followed by its gate.
    norms_values: bool = False  # Like the QK norm, but with no weight.
    has_sinks: bool = False  # Each head has a learnt score, which takes a share of the softmax and has no value.
    query_growth: QueryGrowth | None = None
    kv_source: str | None = None  # The earlier layer whose cache it reads, if it has no keys and values of its own.
    names: tuple[str, ...] = ("q_proj", "k_proj", "v_proj", "o_proj")  # The first three are equal if they are fused.

    def forward(self, ops: Ops, x: Rows) -> Rows:
        qkv = ops.matmul(self.qkv, x)
        gate = ops.matmul(self.gate, x) if self.gate else None
        return ops.matmul(self.output, ops.attend(self, qkv, gate))

    @property
    def weights(self) -> Weights:
        return [weight for weight in (self.qkv, self.gate, self.qk_norm_weights, self.sinks, self.output) if weight]

    @cached_property
    def heads(self) -> KeysAndValues:
        heads, kv_heads = self._own_heads
        return KeysAndValues(len(heads), len(kv_heads), self.head_size, self.window)

    @property
    def cache(self) -> KeysAndValues | None:
        return None if self.kv_source else self.heads

    @property
    def max_world_size(self) -> int:
        return self.num_heads

    @cached_property
    def qkv(self) -> Linear:
        (heads, kv_heads), size, order = self._own_heads, self.head_size, self.rope.head_order
        q_stride = size * (1 + self.has_output_gate)
        num_q, num_kv = self.num_heads * q_stride, self.num_kv_heads * size
        stored = [(num_q, 0), (num_kv, 0), (num_kv, 0)]
        if self.names[0] == self.names[1]:
            stored = [(num_q + 2 * num_kv, first) for first in (0, num_q, num_q + num_kv)]
        layouts = (heads, q_stride, order), (kv_heads, size, order), (kv_heads, size, [range(size)])
        parts = tuple(
            Part(f"{self.name}.{name}", num_rows, head_rows(*layout, first), size)
            for name, (num_rows, first), layout in zip(self.names, stored, layouts, strict=False)
        )
        return Linear(parts[:1] if self.kv_source else parts, self.hidden_size)

    @cached_property
    def gate(self) -> Linear | None:
        query, size = self.qkv.parts[0], self.head_size
        rows = head_rows(self._own_heads[0], 2 * size, [range(size, 2 * size)])
        gate = Linear((Part(query.name, query.num_stored_rows, rows, size),), self.hidden_size)
        return gate if self.has_output_gate else None

    @cached_property
    def qk_norm_weights(self) -> Vector | None:
        if not self.qk_norms:
            return None
        norms = self.qk_norms[:1] if self.kv_source else self.qk_norms
        parts = (Part(f"{norm.name}.weight", norm.size, self.rope.head_order, norm.size) for norm in norms)
        return Vector(tuple(parts), offset=norms[0].offset)

    @cached_property
    def sinks(self) -> Vector | None:
        return Vector((Part(f"{self.name}.sinks", self.num_heads, self._own_heads[:1]),)) if self.has_sinks else None

    @cached_property
    def output(self) -> Linear:
        heads, size = self._own_heads[0], self._output_head_size
        part = Part.whole(f"{self.name}.{self.names[3]}", self.hidden_size)
        return Linear((part,), self.num_heads * size, range(heads.start * size, heads.stop * size), size)

    @property
    def _output_head_size(self) -> int:
        return self.head_size

    @property
    def _own_heads(self) -> tuple[range, range]:
        return self.rank.heads(self.num_heads, self.num_kv_heads)
