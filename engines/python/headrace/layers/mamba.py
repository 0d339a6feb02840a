"""Mamba-2: a selective state space, with a state of fixed size in place of a KV cache.

For each token and head, with x, B and C from a short convolution and SiLU, and B and C shared by a group of heads:

    dt = clamp(softplus(dt + dt_bias))
    S = S * exp(-exp(A_log) * dt) + outer(B, dt * x)
    output = norm((C @ S + D * x) * silu(z))
"""

from dataclasses import dataclass
from functools import cached_property

from headrace.layers.cache import Recurrent
from headrace.layers.layer import Layer
from headrace.layers.ops import Ops, Rows
from headrace.layers.weights import Linear, Part, Vector, Weights


@dataclass(frozen=True, eq=False)
class Mamba2(Layer):
    """Ranks divide the heads, as they do attention's: a group is like a KV head."""

    num_heads: int
    num_groups: int
    head_size: int
    state_size: int
    conv_width: int
    has_conv_bias: bool
    dt_limits: tuple[float, float]
    num_norm_groups: int  # The norm is taken over each of this many parts of the heads.
    epsilon: float

    def forward(self, ops: Ops, x: Rows) -> Rows:
        return ops.matmul(self.output, ops.selective_scan(self, ops.matmul(self.input, x)))

    @property
    def weights(self) -> Weights:
        weights = self.input, self.conv, self.conv_bias, self.scalars, self.norm_weight, self.output
        return [weight for weight in weights if weight]

    @cached_property
    def cache(self) -> Recurrent:
        heads, groups = self.rank.heads(self.num_heads, self.num_groups)
        return Recurrent(len(groups), len(heads), self.state_size, self.head_size, self.conv_width)

    @property
    def max_world_size(self) -> int:
        return self.num_heads

    @property
    def own_heads(self) -> range:
        return self.rank.heads(self.num_heads, self.num_groups)[0]

    @cached_property
    def input(self) -> Linear:
        """x, B, C, z and dt. The checkpoint has z first."""
        z, *convolved, dt = self._parts("in_proj", "xxBBs")
        return Linear((*convolved, z, dt), self.hidden_size)

    @cached_property
    def conv(self) -> Vector:
        return Vector(self._parts("conv1d.weight", "xBB"), row_shape=(1, self.conv_width))

    @cached_property
    def conv_bias(self) -> Vector | None:
        return Vector(self._parts("conv1d.bias", "xBB")) if self.has_conv_bias else None

    @cached_property
    def scalars(self) -> Vector:
        return Vector(self._parts("A_log", "s") + self._parts("dt_bias", "s") + self._parts("D", "s"))

    @cached_property
    def norm_weight(self) -> Vector:
        return Vector(self._parts("norm.weight", "x"))

    @cached_property
    def output(self) -> Linear:
        part, (own,) = Part.whole(f"{self.name}.out_proj", self.hidden_size), self.norm_weight.parts
        return Linear((part,), own.num_stored_rows, own.rows[0], self.head_size)

    def _parts(self, name: str, kinds: str) -> tuple[Part, ...]:
        """Of a tensor that holds those kinds of rows: x for the heads, B for the groups, s for one number a head."""
        heads, groups = self.rank.heads(self.num_heads, self.num_groups)
        by_kind = {
            "x": (heads, self.num_heads, self.head_size),
            "B": (groups, self.num_groups, self.state_size),
            "s": (heads, self.num_heads, 1),
        }
        num_rows, first, parts = sum(by_kind[kind][1] * by_kind[kind][2] for kind in kinds), 0, []
        for kind in kinds:
            own, count, size = by_kind[kind]
            rows = range(first + own.start * size, first + own.stop * size)
            parts.append(Part(f"{self.name}.{name}", num_rows, (rows,), None if kind == "s" else size))
            first += count * size
        return tuple(parts)
