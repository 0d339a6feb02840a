"""How a layer declares its weights. Loading, tensor parallelism, LoRA and memory estimates all follow from these."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from itertools import chain, pairwise
from typing import Any

import numpy as np


@dataclass(frozen=True, slots=True)
class Part:
    """The rows of one of the checkpoint's tensors that this rank uses, in the order in which it uses them."""

    name: str
    num_stored_rows: int
    rows: tuple[range, ...]
    head_size: int | None = None  # If the rows are heads, which a device may pad.

    @classmethod
    def whole(cls, name: str, num_rows: int, head_size: int | None = None) -> "Part":
        return cls(name, num_rows, (range(num_rows),), head_size)

    @property
    def num_rows(self) -> int:
        return sum(map(len, self.rows))

    @property
    def index(self) -> Any:
        """For NumPy. A slice where possible, since that copies nothing."""
        if all(first.stop == second.start and first.step == second.step == 1 for first, second in pairwise(self.rows)):
            return slice(self.rows[0].start, self.rows[-1].stop, self.rows[0].step)
        return np.fromiter(chain(*self.rows), np.int64)


class Role(Enum):
    """Decides how far a matrix may be quantised."""

    BLOCK = auto()
    GATE = auto()  # A small matrix that steers much else, so it is not worth making int4.
    ROUTER = auto()  # Is multiplied in float32, since a small error can pick another expert.
    EMBEDDING = auto()
    LM_HEAD = auto()


@dataclass(frozen=True, slots=True, eq=False)
class Linear:
    """One matmul, fused from the checkpoint's linear layers that share an input. Each has a bias if it is stored."""

    parts: tuple[Part, ...]
    num_inputs: int
    columns: range | None = None  # This rank's inputs, if it is row-parallel.
    input_head_size: int | None = None
    role: Role = Role.BLOCK
    is_gated: bool = False  # The two parts are a gate and an up projection.
    num_experts: int = 0  # If set, there is a matrix for each, and "{}" in the names stands for its number.
    num_heads: int = 0  # If set, the matrix is block-diagonal: each head's rows multiply only that head's inputs.
    is_transposed: bool = False  # Each head's block is used transposed.
    zero_columns: tuple[int, ...] = ()  # In each head's block, a column of zeros goes before each of these.
    tied_to: "Linear | None" = None

    @property
    def column_index(self) -> slice:
        return slice(self.columns.start, self.columns.stop) if self.columns else slice(None)

    @property
    def adds_bias(self) -> bool:
        """A row-parallel bias is added on the first rank only."""
        return not (self.columns and self.columns.start)

    @property
    def num_own_inputs(self) -> int:
        return len(self.columns) if self.columns else self.num_inputs

    @property
    def num_weights(self) -> int:
        num_rows = max(1, self.num_experts) * sum(part.num_rows for part in self.parts)
        return 0 if self.tied_to else num_rows * self.num_own_inputs

    @property
    def is_lora_target(self) -> bool:
        return self.role in (Role.BLOCK, Role.GATE) and not (self.num_experts or self.num_heads)


@dataclass(frozen=True, slots=True, eq=False)
class Vector:
    """Small weights that stay float32, such as a norm's. They load as (stored + offset) * scale."""

    parts: tuple[Part, ...]
    row_shape: tuple[int, ...] = ()
    offset: float = 0.0
    scale: float = 1.0

    @classmethod
    def whole(cls, name: str, size: int) -> "Vector":
        return cls((Part.whole(name, size),))


@dataclass(frozen=True, slots=True, eq=False)
class Table:
    """An embedding that is only looked up, never multiplied. Each token's row is a slice for each layer."""

    name: str
    num_rows: int
    num_slices: int
    slice_size: int

    @property
    def num_weights(self) -> int:
        return self.num_rows * self.num_slices * self.slice_size


Weights = list[Linear | Vector | Table]


def head_rows(heads: range, stride: int, within: Iterable[range], first: int = 0) -> tuple[range, ...]:
    """The rows `within` each of those heads, in a tensor that has a head at every `stride` rows from `first` on."""
    starts, within = (first + head * stride for head in heads), tuple(within)
    return tuple(range(start + rows.start, start + rows.stop, rows.step) for start in starts for rows in within)
