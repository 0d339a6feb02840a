"""The normalisations."""

from dataclasses import dataclass
from functools import cached_property

from headrace.layers.weights import Part, Vector


@dataclass(frozen=True, eq=False)
class RMSNorm:
    name: str
    size: int
    epsilon: float
    offset: float = 0.0  # 1 in the families that multiply by 1 + weight.
    scale: float = 1.0  # A constant factor of its output, which is folded into the weight.
    weight_name: str = "weight"
    is_kept: bool = False  # Its output replaces the residual stream, as in a post-norm model.

    @cached_property
    def weight(self) -> Vector:
        part = Part.whole(f"{self.name}.{self.weight_name}", self.size)
        return Vector((part,), offset=self.offset, scale=self.scale)

    @cached_property
    def bias(self) -> Vector | None:
        return None

    @property
    def weights(self) -> list[Vector]:
        return [self.weight, *([self.bias] if self.bias else [])]


@dataclass(frozen=True, eq=False)
class LayerNorm(RMSNorm):
    """Subtracts the mean first. Only `Ops.add_and_norm` takes it."""

    has_bias: bool = True

    @cached_property
    def bias(self) -> Vector | None:
        return Vector.whole(f"{self.name}.bias", self.size) if self.has_bias else None
