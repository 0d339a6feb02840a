"""Weights that are multiplied as floats."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numba.core import cgutils
from numpy.typing import NDArray

from headrace.kernels.bfloat16 import BFLOAT16, to_bfloat16, to_float32
from headrace.kernels.cpu import emit
from headrace.kernels.cpu.emit import F32, FLOATS, I8, I16, I32, I64, INTS, SHORTS, Value, constant
from headrace.kernels.cpu.formats.base import (
    GROUP,
    SQUARE,
    TURN_STEPS,
    Cursor,
    InputStep,
    Sums,
    WeightFormat,
    by_column,
    store_steps,
)
from headrace.kernels.cpu.isa import ISA
from headrace.kernels.quantized import E4M3, Quantized, Weight


class _Floats(WeightFormat):
    """A step is one word for each column."""

    header_bytes = 0

    def __init__(self, name: str, dtype: Any, word: Any = np.uint32, input_bytes: int = 4) -> None:
        self._dtype, self._word = np.dtype(dtype), word
        super().__init__(name, self.header_bytes + SQUARE * self._dtype.itemsize, input_bytes)

    def fill(self, squares: NDArray[np.uint8], weights: Weight) -> None:
        assert not isinstance(weights, Quantized)
        if weights.dtype != self._dtype:
            floats = to_float32(weights)
            weights = to_bfloat16(floats) if self._dtype == BFLOAT16 else floats.astype(self._dtype)
        self._values(squares)[:] = by_column(weights, squares.shape[:2], GROUP, self._word)

    def rows(self, squares: NDArray[np.uint8], panels: NDArray[Any], columns: NDArray[Any]) -> NDArray[np.float32]:
        return to_float32(self._values(squares)[panels, :, :, columns].view(self._dtype).reshape(len(panels), -1))

    def emit_widen(self, cursor: Cursor, group: Value, out: Value) -> None:
        store_steps(cursor.b, self._steps(cursor), out)

    def emit_multiply(
        self, cursor: Cursor, group: Value, inputs: Value, sums: Sums, on_step: Callable[[int], None]
    ) -> None:
        b, (kind, combine) = cursor.b, (F32, ISA.multiply_add) if self.input_bytes == 4 else (I32, ISA.dot_bfloat16)
        for step in self._steps(cursor):
            on_step(step.number)
            for (row, half), variable in sums.items():
                x = emit.splat(b, emit.load(b, kind, step.address(b, inputs, 4), row * self.group_bytes))
                b.store(combine(b, step.columns[half], x, b.load(variable)), variable)

    def _values(self, squares: NDArray[np.uint8]) -> NDArray[Any]:
        return squares[:, :, self.header_bytes :].view(self._word).reshape(*squares.shape[:2], -1, GROUP)

    def _steps(self, cursor: Cursor) -> Iterator[InputStep]:
        """Emits the loop over one square, and yields inside it."""
        square, word_bytes = cursor.address, np.dtype(self._word).itemsize
        num_parts = word_bytes * self.input_bytes // 4 // self._dtype.itemsize  # Steps that one stored word serves.
        cursor.skip(self.header_bytes)
        with cgutils.for_range(cursor.b, I64(self.num_turns)) as turn:
            for number in range(TURN_STEPS):
                columns = {half: self._column(cursor, square, half, number % num_parts) for half in cursor.halves}
                cursor.skip(0 if (number + 1) % num_parts else GROUP * word_bytes)
                yield InputStep(turn.index, number, columns)

    def _column(self, cursor: Cursor, square: Value, half: int, part: int) -> Value:
        return cursor.load(F32, cursor.address, half)


class _Float16(_Floats):
    def _column(self, cursor: Cursor, square: Value, half: int, part: int) -> Value:
        return ISA.widen_half(cursor.b, cursor.load(I16, cursor.address, half))


class _BFloat16(_Floats):
    def _column(self, cursor: Cursor, square: Value, half: int, part: int) -> Value:
        b, lanes = cursor.b, cursor.load(I32, cursor.address, half)
        return b.bitcast(b.and_(lanes, constant(INTS, -0x10000)) if part else b.shl(lanes, constant(INTS, 16)), FLOATS)


class _Float8(_Floats):
    """E4M3, after a float32 scale for each column. Its bits, placed in a float16, are its value / 256."""

    header_bytes = 4 * GROUP

    def fill(self, squares: NDArray[np.uint8], weights: Weight) -> None:
        assert isinstance(weights, Quantized)
        self._scales(squares)[:] = by_column(to_float32(weights.scales) * 256, squares.shape[:2], 1)[:, :, 0]
        super().fill(squares, weights.values)

    def rows(self, squares: NDArray[np.uint8], panels: NDArray[Any], columns: NDArray[Any]) -> NDArray[np.float32]:
        scales = self._scales(squares)[panels, :, columns, None] / 256
        return to_float32(E4M3[self._values(squares)[panels, :, :, columns]] * scales).reshape(len(panels), -1)

    def _scales(self, squares: NDArray[np.uint8]) -> NDArray[np.float32]:
        return squares[:, :, : self.header_bytes].view(np.float32)

    def _column(self, cursor: Cursor, square: Value, half: int, part: int) -> Value:
        b = cursor.b
        shifted = b.shl(b.sext(cursor.load(I8, cursor.address, half), SHORTS), constant(SHORTS, 7))
        levels = ISA.widen_half(b, b.and_(shifted, constant(SHORTS, ~0x4000)))  # The sign had spread into the exponent.
        return b.fmul(levels, cursor.load(F32, square, half))


FP32 = _Floats("fp32", np.float32)
FP16 = _Float16("fp16", np.float16, np.uint16)
BF16 = _BFloat16("bf16", BFLOAT16)
BF16_DOT = _Floats("bf16_dot", BFLOAT16, input_bytes=2)
FP8 = _Float8("fp8", np.uint8, np.uint8)
