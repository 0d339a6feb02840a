"""LoRA adapters: as read from disk, and as packed by a Runner."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

Tuning = Mapping[str, Mapping[str, Any]]
"""For each layer's name, the float32 arrays that an adapter holds for it, by role. Any role may be absent.

- `a` [rank, inputs] and `b` [outputs, rank], which holds the adapter's scale. LoRA adds `b @ a` to the weight.
- `magnitude`: DoRA's length for each output's row of the weight.
- `bias` replaces the layer's bias, and `extra_bias` is added to it.
- `weight` replaces this layer's weight alone. `shared_weight` also replaces that of a layer that is tied to it.
- `rows` replaces the rows of the shared weight that `row_ids` lists.
"""


@dataclass(frozen=True, slots=True, eq=False)
class Adapter:
    key: bytes  # A digest of the weights, which keeps this adapter's prefix cache entries apart from others.
    packed: Any


@runtime_checkable
class Adaptable(Protocol):
    """A Runner that honours `Chunk.adapter`."""

    def pack_adapter(self, tuning: Tuning) -> Any:
        """May be called during a step. Raises ConfigError for what it cannot apply."""
        ...
