"""What every weight format has, and the cursor with which the microkernel walks its squares."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numba.core import cgutils
from numpy.typing import NDArray

from headrace.kernels.cpu import emit
from headrace.kernels.cpu.emit import LANES, Builder, Value
from headrace.kernels.cpu.isa import ISA
from headrace.kernels.quantized import Weight

GROUP = 2 * LANES
SQUARE = GROUP * GROUP
VECTOR_BYTES = 4 * LANES
TURN_STEPS = 8  # The loop over a square is unrolled by this many steps. A turn is one iteration.

SHIFTER = 12582912.0
"""1.5 * 2**23. Adding it rounds a float to an integer, and leaves that integer in the float's low bits."""

# Byte offsets in a group of int8 activations, after the values. A start is an int32 accumulator's initial value.
INPUT_SCALE, INPUT_SUM, INT8_START, INT4_START, HALF_STARTS = range(GROUP, GROUP + 20, 4)
HALF_BIAS = 32  # The weights' bias that the starts of the group's two halves cancel.

FORMATS: dict[str, "WeightFormat"] = {}
"""Kernels are compiled for a format's name."""

Sums = dict[tuple[int, int], Value]  # Accumulators, by row and by half of the panel.


class Cursor:
    """Walks a panel's squares. Halves 2 and 3 belong to another panel, which lies `second` bytes further on."""

    def __init__(self, b: Builder, panel: Value, halves: range, second: Value | int = 0) -> None:
        self.b, self.halves, self._second = b, halves, second
        self._place = cgutils.alloca_once_value(b, panel)
        self.superblock = cgutils.alloca_once_value(b, panel)  # The address of the current one's header.

    @property
    def address(self) -> Value:
        return self.b.load(self._place)

    def skip(self, num_bytes: Value | int) -> None:
        self.b.store(emit.offset(self.b, self.address, num_bytes), self._place)

    def load(self, element: Any, address: Value, half: int, displacement: int = 0) -> Value:
        """One half of a row that has an element for each column."""
        own = emit.offset(self.b, address, half // 2, self._second)
        size = element.width // 8 if hasattr(element, "width") else 4
        return emit.load(self.b, emit.vector(element), own, displacement + half % 2 * LANES * size)


class InputStep(NamedTuple):
    """The unpacked weights of one step."""

    turn: Value
    number: int  # Within the turn.
    columns: dict[int, Value]  # By half: a panel is two vectors wide.

    def address(self, b: Builder, first: Value, step_bytes: int) -> Value:
        return emit.offset(b, emit.offset(b, first, self.turn, TURN_STEPS * step_bytes), self.number * step_bytes)


class WeightFormat(ABC):
    squares_together = 1  # A panel can be cut only after a multiple of this many squares.

    def __init__(self, name: str, square_bytes: int, input_bytes: int) -> None:
        self.name, self.square_bytes, self.input_bytes = name, square_bytes, input_bytes
        FORMATS[name] = self

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)

    @property
    def is_integer(self) -> bool:
        return self.input_bytes == 1

    @property
    def group_bytes(self) -> int:
        """Of one row's activations."""
        return HALF_STARTS + 8 if self.is_integer else GROUP * self.input_bytes

    @property
    def tile_rows(self) -> int:
        return ISA.int8_rows if self.is_integer else ISA.float_rows

    @property
    def num_turns(self) -> int:
        return GROUP * self.input_bytes // 4 // TURN_STEPS

    @property
    def wide(self) -> "WeightFormat":
        """The plain format that takes the same activations."""
        return FORMATS[{4: "fp32", 2: "bf16_dot", 1: "int8"}[self.input_bytes]]

    @property
    def widened(self) -> "WeightFormat":
        """What these weights are unpacked to for many rows. It must give the same bits."""
        return self.wide

    @abstractmethod
    def fill(self, squares: NDArray[np.uint8], weights: Weight) -> None:
        """Packs weights into `squares`, which is [panel, group, byte], with zeros for padding."""

    @abstractmethod
    def rows(self, squares: NDArray[np.uint8], panels: NDArray[Any], columns: NDArray[Any]) -> NDArray[np.float32]:
        """Unpacks one output's weights for each pair of a panel and a column."""

    @abstractmethod
    def emit_widen(self, cursor: Cursor, group: Value, out: Value) -> None:
        """Emits code that writes the next square at `out`, in the widened format."""

    @abstractmethod
    def emit_multiply(
        self, cursor: Cursor, group: Value, inputs: Value, sums: Sums, on_step: Callable[[int], None]
    ) -> None:
        """Emits code that adds the next square times the group of activations at `inputs` to the sums."""


def store_steps(b: Builder, steps: Iterator[InputStep], out: Value) -> None:
    for step in steps:
        for half, values in step.columns.items():
            emit.store(b, values, step.address(b, out, 2 * VECTOR_BYTES), half * VECTOR_BYTES)


def by_column(array: NDArray[Any], sizes: tuple[int, ...], width: int, word: Any = None) -> NDArray[Any]:
    """[outputs, groups * width], padded with zeros, as [panel, group, word, column]."""
    num_panels, num_groups = sizes
    whole = np.zeros((num_panels * GROUP, num_groups * width), array.dtype)
    whole[: len(array), : array.shape[1]] = array
    return whole.view(word or array.dtype).reshape(num_panels, GROUP, num_groups, -1).transpose(0, 2, 3, 1)


def _named(name: str) -> WeightFormat:
    return FORMATS[name]
