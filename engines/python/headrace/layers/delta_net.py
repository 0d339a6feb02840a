"""The gated delta net: linear attention, with a state of fixed size in place of a KV cache.

For each token and value head, with q, k and v from a short convolution and SiLU, and q and k of unit length:

    S = S * exp(-exp(A_log) * softplus(a + dt_bias))
    S = S + outer(k, sigmoid(b) * (v - k @ S))
    output = norm(q @ S / sqrt(key_size)) * silu(z)
"""

from dataclasses import dataclass
from functools import cached_property

from headrace.layers.cache import Recurrent
from headrace.layers.layer import Layer
from headrace.layers.ops import Ops, Rows
from headrace.layers.weights import Linear, Part, Role, Vector, Weights, head_rows


@dataclass(frozen=True, eq=False)
class GatedDeltaNet(Layer):
    """Ranks divide the key heads, each with its value heads."""

    num_key_heads: int
    num_value_heads: int
    key_size: int
    value_size: int
    conv_width: int
    epsilon: float
    is_fused: bool = False  # The checkpoint has in_proj_qkvz and in_proj_ba, with each key head's rows together.

    def forward(self, ops: Ops, x: Rows) -> Rows:
        return ops.matmul(self.output, ops.delta_rule(self, ops.matmul(self.qkvz, x), ops.matmul(self.ba, x)))

    @property
    def weights(self) -> Weights:
        return [self.qkvz, self.ba, self.conv, self.decay, self.norm_weight, self.output]

    @cached_property
    def cache(self) -> Recurrent:
        num_own = len(self._own_heads)
        return Recurrent(num_own, num_own * self._group_size, self.key_size, self.value_size, self.conv_width)

    @property
    def max_world_size(self) -> int:
        return self.num_key_heads

    @cached_property
    def qkvz(self) -> Linear:
        if self.is_fused:
            return Linear(self._parts("in_proj_qkvz", "qkvv", are_interleaved=True), self.hidden_size)
        return Linear(self._parts("in_proj_qkv", "qkv") + self._parts("in_proj_z", "v"), self.hidden_size)

    @cached_property
    def ba(self) -> Linear:
        """A matmul of its own, because quantised checkpoints leave these few rows as floats."""
        apart = self._parts("in_proj_b", "s") + self._parts("in_proj_a", "s")
        parts = self._parts("in_proj_ba", "ss", are_interleaved=True) if self.is_fused else apart
        return Linear(parts, self.hidden_size, role=Role.GATE)

    @cached_property
    def conv(self) -> Vector:
        return Vector(self._parts("conv1d.weight", "qkv"), row_shape=(1, self.conv_width))

    @cached_property
    def decay(self) -> Vector:
        return Vector(self._parts("A_log", "s") + self._parts("dt_bias", "s"))

    @cached_property
    def norm_weight(self) -> Vector:
        return Vector((Part.whole(f"{self.name}.norm.weight", self.value_size, self.value_size),))

    @cached_property
    def output(self) -> Linear:
        part, width = Part.whole(f"{self.name}.out_proj", self.hidden_size), self._group_size * self.value_size
        columns = range(self._own_heads.start * width, self._own_heads.stop * width)
        return Linear((part,), self.num_key_heads * width, columns, self.value_size)

    @property
    def _group_size(self) -> int:
        return self.num_value_heads // self.num_key_heads

    @property
    def _own_heads(self) -> range:
        return self.rank.share(self.num_key_heads, 1)

    def _parts(self, name: str, kinds: str, are_interleaved: bool = False) -> tuple[Part, ...]:
        """Of a tensor that holds those kinds of rows: q, k, v for the value heads, or s for a scalar for each."""
        head_sizes = [{"q": self.key_size, "k": self.key_size, "v": self.value_size, "s": None}[kind] for kind in kinds]
        widths = [
            (size or 1) * (1 if k in "qk" else self._group_size) for k, size in zip(kinds, head_sizes, strict=True)
        ]
        parts = []
        for number, (width, head_size) in enumerate(zip(widths, head_sizes, strict=True)):
            before = sum(widths[:number])
            stride, first = (sum(widths), before) if are_interleaved else (width, before * self.num_key_heads)
            rows = head_rows(self._own_heads, stride, [range(width)], first)
            parts.append(Part(f"{self.name}.{name}", self.num_key_heads * sum(widths), rows, head_size))
        return tuple(parts)
