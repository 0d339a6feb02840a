"""LoRA adapters: as they are read, and as a Runner holds them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

Factors = Mapping[str, tuple[Any, Any]]
"""For each linear layer's name, float32 arrays A [rank, inputs] and B [outputs, rank]. The layer gains B @ A."""


@dataclass(frozen=True, slots=True, eq=False)
class Adapter:
    key: bytes  # A digest of the weights, which keeps its cached keys and values apart.
    packed: Any


@runtime_checkable
class Adaptable(Protocol):
    """A Runner that honours `Chunk.adapter`."""

    def pack_adapter(self, factors: Factors) -> Any:
        """May be called during a step. Raises ConfigError for factors that it cannot apply."""
        ...
