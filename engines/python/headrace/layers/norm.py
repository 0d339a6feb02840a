"""Root-mean-square normalisation."""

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

    @cached_property
    def weight(self) -> Vector:
        part = Part.whole(f"{self.name}.{self.weight_name}", self.size)
        return Vector((part,), offset=self.offset, scale=self.scale)
