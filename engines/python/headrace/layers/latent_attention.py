"""Multi-head latent attention (MLA), which caches one compressed head for each token.

A head's key is kv_b_proj's key block times the token's latent, and its value is the value block times the same latent.
So the key block moves over to the query, and the value block behind the softmax. What is left is attention with one KV
head: the latent, joined by the key's rotary part. It is cached once, and serves as both key and value.
"""

from dataclasses import dataclass, replace
from functools import cached_property

from headrace.layers.attention import Attention
from headrace.layers.cache import KeysAndValues
from headrace.layers.norm import RMSNorm
from headrace.layers.ops import Ops, Rows
from headrace.layers.weights import Linear, Part, Role, Weights, head_rows

SIZE_MULTIPLE = 64  # Of the latent and of each part of a head, so that no device has to pad them.
_EPSILON = 1e-6


@dataclass(frozen=True, eq=False, kw_only=True)
class LatentAttention(Attention):
    """`head_size` is the latent's size plus the rotary size, and `num_kv_heads` is 1."""

    query_rank: int | None  # The queries' own bottleneck.
    content_size: int  # The part of a query or key that RoPE leaves alone.
    value_size: int
    is_interleaved: bool  # The checkpoint stores each rotary pair side by side.

    def forward(self, ops: Ops, x: Rows) -> Rows:
        key = ops.norm(ops.matmul(self.latent, x), self.latent_norm), ops.matmul(self.key_rotary, x)
        if self.query_rank:
            x = ops.norm(ops.matmul(self.query_down, x), self.query_norm)
        queries = ops.matmul(self.key_blocks, ops.matmul(self.query_content, x)), ops.matmul(self.query_rotary, x)
        latents = ops.attend(self, ops.join_latents(self, queries, key), None)
        return ops.matmul(self.output, ops.matmul(self.value_blocks, latents))

    @property
    def weights(self) -> Weights:
        bottleneck: Weights = [self.query_down, self.query_norm.weight] if self.query_rank else []
        of_keys: Weights = [self.latent, self.latent_norm.weight, self.key_rotary, self.key_blocks, self.value_blocks]
        return [*of_keys, *bottleneck, self.query_content, self.query_rotary, self.output]

    @cached_property
    def heads(self) -> KeysAndValues:
        return replace(super().heads, has_values=False)

    @property
    def latent_size(self) -> int:
        return self.head_size - self.rope.rotary_size

    @cached_property
    def latent(self) -> Linear:
        return self._of_key((range(self.latent_size),))

    @cached_property
    def latent_norm(self) -> RMSNorm:
        return RMSNorm(f"{self.name}.kv_a_layernorm", self.latent_size, _EPSILON)

    @cached_property
    def key_rotary(self) -> Linear:
        return self._of_key(self._rotary_rows(self.latent_size))

    @cached_property
    def query_down(self) -> Linear:
        return Linear((Part.whole(f"{self.name}.q_a_proj", self.query_norm.size),), self.hidden_size)

    @cached_property
    def query_norm(self) -> RMSNorm:
        return RMSNorm(f"{self.name}.q_a_layernorm", self.query_rank or 0, _EPSILON)

    @cached_property
    def query_content(self) -> Linear:
        return self._of_queries((range(self.content_size),))

    @cached_property
    def query_rotary(self) -> Linear:
        return self._of_queries(self._rotary_rows(self.content_size))

    @cached_property
    def key_blocks(self) -> Linear:
        return self._blocks(range(self.content_size), is_transposed=True)

    @cached_property
    def value_blocks(self) -> Linear:
        """Its inputs are mixtures of whole keys, so it has to pass over their rotary parts."""
        blocks = self._blocks(range(self.content_size, self.content_size + self.value_size), is_transposed=False)
        return replace(blocks, zero_columns=(0, self.latent_size // 2) * (self.rope.rotary_size // 2))

    @property
    def _output_head_size(self) -> int:
        return self.value_size

    def _rotary_rows(self, first: int) -> tuple[range, ...]:
        end = first + self.rope.rotary_size
        return (range(first, end, 2), range(first + 1, end, 2)) if self.is_interleaved else (range(first, end),)

    def _of_key(self, rows: tuple[range, ...]) -> Linear:
        return Linear((Part(f"{self.name}.kv_a_proj_with_mqa", self.head_size, rows),), self.hidden_size)

    def _of_queries(self, within: tuple[range, ...]) -> Linear:
        name, stride = "q_b_proj" if self.query_rank else "q_proj", self.content_size + self.rope.rotary_size
        part = Part(f"{self.name}.{name}", self.num_heads * stride, head_rows(self._own_heads[0], stride, within))
        return Linear((part,), self.query_rank or self.hidden_size)

    def _blocks(self, within: range, is_transposed: bool) -> Linear:
        heads, stride = self._own_heads[0], self.content_size + self.value_size
        part = Part(f"{self.name}.kv_b_proj", self.num_heads * stride, head_rows(heads, stride, [within]))
        return Linear((part,), self.latent_size, role=Role.GATE, num_heads=len(heads), is_transposed=is_transposed)
