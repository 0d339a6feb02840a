"""The gated MLP: SwiGLU or GeGLU."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from headrace.layers.layer import Layer
from headrace.layers.ops import Ops, Rows
from headrace.layers.weights import Linear, Part, Vector


class Activation(NamedTuple):
    """x * sigmoid(slope * x + cube * x**3)"""

    slope: float
    cube: float


_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
ACTIVATIONS = {"silu": Activation(1.0, 0.0), "gelu_pytorch_tanh": Activation(_GELU_SLOPE, 0.044715 * _GELU_SLOPE)}


@dataclass(frozen=True, eq=False)
class GatedMLP(Layer):
    intermediate_size: int
    activation: Activation
    is_fused: bool = False  # The checkpoint has one gate_up_proj.
    num_experts: int = 0  # As in Linear.

    def forward(self, ops: Ops, x: Rows) -> Rows:
        return ops.matmul(self.down, ops.gated_matmul(self.gate_up, x, self.activation))

    @property
    def weights(self) -> list[Linear | Vector]:
        return [self.gate_up, self.down]

    @cached_property
    def gate_up(self) -> Linear:
        size = self.intermediate_size
        own = self.rank.share(size)
        stored = [("gate_proj", size, 0), ("up_proj", size, 0)]
        if self.is_fused:
            stored = [("gate_up_proj", 2 * size, first) for first in (0, size)]
        parts = (
            Part(f"{self.name}.{name}", num_rows, (range(first + own.start, first + own.stop),))
            for name, num_rows, first in stored
        )
        return Linear(tuple(parts), self.hidden_size, is_gated=True, num_experts=self.num_experts)

    @cached_property
    def down(self) -> Linear:
        part, size = Part.whole(f"{self.name}.down_proj", self.hidden_size), self.intermediate_size
        return Linear((part,), size, self.rank.share(size), num_experts=self.num_experts)
