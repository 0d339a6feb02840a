"""LoRA adapters: as read from disk, and as packed by a Runner."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

Factors = Mapping[str, tuple[Any, Any]]
"""For each linear layer's name, float32 arrays A [rank, inputs] and B [outputs, rank]. LoRA adds B @ A."""


@dataclass(frozen=True, slots=True, eq=False)
class Adapter:
    key: bytes  # A digest of the weights, which keeps this adapter's prefix cache entries apart from others.
    packed: Any


@runtime_checkable
class Adaptable(Protocol):
    """A Runner that honours `Chunk.adapter`."""

    def pack_adapter(self, factors: Factors) -> Any:
        """May be called during a step. Raises ConfigError for factors that it cannot apply."""
        ...
