"""Generates the code that unpacks a panel's squares (see `formats`) into vectors for the microkernel."""

from collections.abc import Iterator
from typing import NamedTuple

from numba.core import cgutils

from headrace.kernels.cpu import emit
from headrace.kernels.cpu.emit import BYTES, FLOATS, I8, I64, INTS, LANES, SHORTS, Builder, Value, constant, vector
from headrace.kernels.cpu.formats import BF16, FP16, GROUP, INT4, MXFP4, PRUNED, SCALES_BYTES, WeightFormat
from headrace.kernels.cpu.isa import ISA
from headrace.kernels.int4 import FP4_LEVELS

VECTOR_BYTES = 4 * LANES
TURN_STEPS = 8  # The loop over a square is unrolled by this many steps. A turn is one iteration.


def turns_in(form: WeightFormat) -> int:
    return GROUP // form.wide.step_inputs // TURN_STEPS


class InputStep(NamedTuple):
    """The unpacked weights of one step of the wide format."""

    turn: Value
    number: int  # Within the turn.
    columns: dict[int, Value]  # By half: a panel is two vectors wide.

    def address(self, b: Builder, first: Value, step_bytes: int) -> Value:
        return emit.offset(b, emit.offset(b, first, self.turn, TURN_STEPS * step_bytes), self.number * step_bytes)


class Squares:
    """A cursor over a panel's squares. Halves 2 and 3 belong to another panel, which lies `second` bytes further on."""

    def __init__(self, b: Builder, form: WeightFormat, panel: Value, halves: range, second: Value | int = 0) -> None:
        self._b, self._form, self._halves, self._second = b, form, halves, second
        self._place = cgutils.alloca_once_value(b, panel)

    @property
    def address(self) -> Value:
        return self._b.load(self._place)

    def scales(self, square: Value, half: int) -> Value:
        own = emit.offset(self._b, square, half // 2, self._second)
        return ISA.widen_half(self._b, emit.load(self._b, SHORTS, own, half % 2 * LANES * 2))

    def steps(self) -> Iterator[InputStep]:
        """Emits the loop over one square, and yields inside it."""
        b, form, square = self._b, self._form, self.address
        step_bytes = VECTOR_BYTES if form is FP16 else 2 * VECTOR_BYTES
        offsets = {half: self._offsets(square, half) for half in self._halves if form is INT4}
        self._skip(form.header_bytes)
        num_parts = form.step_inputs // form.wide.step_inputs  # Wide steps in one stored step.
        with cgutils.for_range(b, I64(turns_in(form))) as turn:
            for number in range(TURN_STEPS):
                if form is PRUNED:
                    columns = self._expanded(emit.offset(b, square, 16 * number))
                else:
                    columns = {half: self._column(half, number % num_parts, offsets.get(half)) for half in self._halves}
                    self._skip(0 if (number + 1) % num_parts else step_bytes)
                yield InputStep(turn.index, number, columns)

    def _skip(self, num_bytes: Value | int) -> None:
        self._b.store(emit.offset(self._b, self.address, num_bytes), self._place)

    def _column(self, half: int, part: int, offsets: Value | None) -> Value:
        b, form = self._b, self._form
        if form is FP16:
            return ISA.widen_half(b, emit.load(b, SHORTS, self.address, half * LANES * 2))
        lanes = emit.load(b, INTS, emit.offset(b, self.address, half // 2, self._second), half % 2 * VECTOR_BYTES)
        if form is BF16:
            lanes = b.and_(lanes, constant(INTS, -0x10000)) if part else b.shl(lanes, constant(INTS, 16))
        if form.has_nibbles:
            nibbles = b.and_(b.lshr(lanes, constant(INTS, 4 * part)), constant(INTS, 0x0F0F0F0F))
            if form is MXFP4:
                return ISA.look_up(b, [level + ISA.int4_bias for level in FP4_LEVELS], nibbles)
            lanes = b.bitcast(b.add(b.bitcast(nibbles, BYTES), offsets), INTS)
        return lanes if form.is_integer else b.bitcast(lanes, FLOATS)

    def _offsets(self, square: Value, half: int) -> Value:
        offsets = emit.load(self._b, vector(I8), square, SCALES_BYTES + half * LANES)
        return emit.pick(self._b, offsets, (byte // 4 for byte in range(VECTOR_BYTES)))

    def _expanded(self, masks: Value) -> dict[int, Value]:
        b, columns = self._b, {}
        for half in (0, 1):
            mask = emit.load(b, I64, masks, SCALES_BYTES + 8 * half)
            columns[half] = b.bitcast(emit.load_expanded(b, self.address, mask, ISA.int8_bias), INTS)
            self._skip(b.ctpop(mask))
        return columns
