"""The MLPs: gated, as in SwiGLU and GeGLU, plain, or with a squared ReLU."""

import math
from abc import abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from headrace.layers.layer import Layer
from headrace.layers.ops import Ops, Rows
from headrace.layers.weights import Linear, Part, Weights


class Activation(NamedTuple):
    """gate * sigmoid(slope * gate + cube * gate**3) * (up + up_offset)"""

    slope: float
    cube: float
    limit: float = math.inf  # First the gate is clamped from above, and the up from both sides.
    up_offset: float = 0.0
    is_exact_gelu: bool = False  # Then the normal distribution's CDF of the gate takes the sigmoid's place.


FUSED_NAMES = ("gate_up_proj", "gate_up_proj", "down_proj")
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
ACTIVATIONS = {
    "silu": Activation(1.0, 0.0),
    "gelu": Activation(0.0, 0.0, is_exact_gelu=True),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new"), Activation(_GELU_SLOPE, 0.044715 * _GELU_SLOPE)),
}


@dataclass(frozen=True, eq=False)
class MLP(Layer):
    intermediate_size: int
    num_experts: int = field(default=0, kw_only=True)  # As in Linear.

    @cached_property
    @abstractmethod
    def down(self) -> Linear: ...

    def _up(self, name: str) -> Linear:
        part = Part(f"{self.name}.{name}", self.intermediate_size, (self.rank.share(self.intermediate_size),))
        return Linear((part,), self.hidden_size, num_experts=self.num_experts)

    def _down(self, name: str) -> Linear:
        part, size = Part.whole(f"{self.name}.{name}", self.hidden_size), self.intermediate_size
        return Linear((part,), size, self.rank.share(size), num_experts=self.num_experts)


@dataclass(frozen=True, eq=False)
class GatedMLP(MLP):
    activation: Activation
    names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")  # The first two are equal if they are fused.
    is_interleaved: bool = False  # In the fused tensor, the gate's rows alternate with the up's.

    def forward(self, ops: Ops, x: Rows) -> Rows:
        return ops.matmul(self.down, ops.gated_matmul(self.gate_up, x, self.activation))

    @property
    def weights(self) -> Weights:
        return [self.gate_up, self.down]

    @cached_property
    def gate_up(self) -> Linear:
        size, is_fused = self.intermediate_size, self.names[0] == self.names[1]
        sides = range(size), range(size, 2 * size) if is_fused else range(size)
        if self.is_interleaved:
            sides = range(0, 2 * size, 2), range(1, 2 * size, 2)
        own = self.rank.share(size)
        parts = (
            Part(f"{self.name}.{name}", size * (1 + is_fused), (rows[own.start : own.stop],))
            for name, rows in zip(self.names, sides, strict=False)
        )
        return Linear(tuple(parts), self.hidden_size, is_gated=True, num_experts=self.num_experts)

    @cached_property
    def down(self) -> Linear:
        return self._down(self.names[2])


@dataclass(frozen=True, eq=False)
class PlainMLP(MLP):
    activation: Activation
    names: tuple[str, str]

    def forward(self, ops: Ops, x: Rows) -> Rows:
        return ops.matmul(self.down, ops.gated_matmul(self.up, x, self.activation))

    @property
    def weights(self) -> Weights:
        return [self.up, self.down]

    @cached_property
    def up(self) -> Linear:
        return self._up(self.names[0])

    @cached_property
    def down(self) -> Linear:
        return self._down(self.names[1])


@dataclass(frozen=True, eq=False)
class SquaredReluMLP(MLP):
    def forward(self, ops: Ops, x: Rows) -> Rows:
        return ops.matmul(self.down, ops.squared_relu(ops.matmul(self.up, x)))

    @property
    def weights(self) -> Weights:
        return [self.up, self.down]

    @cached_property
    def up(self) -> Linear:
        return self._up("up_proj")

    @cached_property
    def down(self) -> Linear:
        return self._down("down_proj")
