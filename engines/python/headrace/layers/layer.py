"""What attention, an MLP and every other layer have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields, replace
from typing import ClassVar, Self

from headrace.layers.cache import Cache
from headrace.layers.ops import Ops, Rows
from headrace.layers.rank import ONLY_RANK, Rank
from headrace.layers.weights import Weights


@dataclass(frozen=True, eq=False)
class Layer(ABC):
    """Its fields describe the whole layer. Its weights and its cache are those of one `rank`.

    Devices know a weight by its identity, so each is a `cached_property`.
    """

    name: str  # The prefix of its tensors in a checkpoint.
    hidden_size: int
    rank: Rank = field(default=ONLY_RANK, kw_only=True)

    needs_all_reduce: ClassVar[bool] = True  # If not, `forward` gives every rank the whole update.

    def on_rank(self, rank: Rank) -> Self:
        values = {own.name: getattr(self, own.name) for own in fields(self)}
        inner = {name: value.on_rank(rank) for name, value in values.items() if isinstance(value, Layer)}
        return replace(self, rank=rank, **inner)  # type: ignore[arg-type]

    @property
    @abstractmethod
    def weights(self) -> Weights: ...

    @property
    def cache(self) -> Cache | None:
        return None

    @property
    def max_world_size(self) -> int | None:
        """The most ranks that it can be divided among, if few."""
        return None

    @abstractmethod
    def forward(self, ops: Ops, x: Rows) -> Rows:
        """From the normalised residual stream to this rank's part of the update."""
