"""Sparse int8 weights. A square is its scales, a bitmask of the int8 square's nonzero values, and those values."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from headrace.kernels.cpu import emit
from headrace.kernels.cpu.emit import I64, INTS, Value
from headrace.kernels.cpu.formats.base import GROUP, SQUARE, TURN_STEPS, Cursor, InputStep, WeightFormat
from headrace.kernels.cpu.formats.integers import INT8, IntegerFormat
from headrace.kernels.cpu.isa import ISA
from headrace.kernels.cpu.jit import kernel

SCALES_BYTES = 2 * GROUP

_MASK_BYTES = SQUARE // 8
_INT8_BIAS = ISA.int8_bias


class _Pruned(IntegerFormat):
    """It is made from packed int8 squares, by `drop_zeros`. Only the microkernel reads it."""

    def __init__(self) -> None:
        super().__init__(replace(INT8.scheme, name="pruned"), ISA.int8_bias, is_small=False)
        self.square_bytes = SCALES_BYTES + _MASK_BYTES + SQUARE // 2  # An estimate, at 50% sparsity.

    __reduce__ = WeightFormat.__reduce__

    def _steps(self, cursor: Cursor, square: Value) -> Iterator[InputStep]:
        b = cursor.b
        cursor.skip(SCALES_BYTES + _MASK_BYTES)
        for number in range(TURN_STEPS):
            columns = {}
            for half in (0, 1):
                mask = emit.load(b, I64, square, SCALES_BYTES + 16 * number + 8 * half)
                columns[half] = b.bitcast(emit.load_expanded(b, cursor.address, mask, ISA.int8_bias), INTS)
                cursor.skip(b.ctpop(mask))
            yield InputStep(I64(0), number, columns)


PRUNED = _Pruned()


@kernel
def drop_zeros(squares: Any, out: Any, sizes: Any) -> None:
    """Converts int8 squares to the pruned format."""
    end = 0
    for number in range(len(squares)):
        square, first = squares[number], end
        for i in range(SCALES_BYTES):
            out[first + i] = square[i]
        end += SCALES_BYTES + _MASK_BYTES
        for byte in range(_MASK_BYTES):
            mask = 0
            for bit in range(8):
                value = square[SCALES_BYTES + 8 * byte + bit]
                out[end] = value
                mask |= (value != _INT8_BIAS) << bit
                end += value != _INT8_BIAS
            out[first + SCALES_BYTES + byte] = mask
        sizes[number] = end - first
