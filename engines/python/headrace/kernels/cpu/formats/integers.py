"""Weights that are multiplied as small integers, with int8 activations. A `Scheme` decides the whole layout.

A square has a scale for each column and run of inputs; as many minimums or zero points, if any; the values' fifth and
sixth bits, if any; and their low nibbles, two steps to a byte, or whole bytes. In a nested scheme, the squares of each
superblock come after their float16 factors.

Unpacked, a value is its level plus a bias, since x86 multiplies unsigned bytes. The accumulator's start cancels that.
"""

from collections.abc import Callable, Iterator
from functools import cache, cached_property
from typing import Any

import numpy as np
from numba.core import cgutils
from numpy.typing import NDArray

from headrace.kernels import quantized
from headrace.kernels.bfloat16 import to_float32
from headrace.kernels.cpu import emit
from headrace.kernels.cpu.emit import BYTES, F32, FLOATS, I8, I16, I32, I64, INTS, Builder, Value, constant
from headrace.kernels.cpu.formats import base, quantizing
from headrace.kernels.cpu.formats.base import GROUP, SHIFTER, TURN_STEPS, Cursor, InputStep, Sums, by_column
from headrace.kernels.cpu.isa import ISA
from headrace.kernels.quantized import SUPERBLOCK, Quantized, Scheme, Weight, as_floats

_SCALE_TYPES = {"float16": np.float16, "float32": np.float32, "nested": np.int8}
_ROW_BYTES = 4 * GROUP  # A word for each column.
_SHIFTER_BITS = int(np.float32(SHIFTER).view(np.int32))


class IntegerFormat(base.WeightFormat):
    def __init__(self, scheme: Scheme, bias: int, is_small: bool) -> None:
        """With `is_small`, the products of a whole run add up within 16 bits, and the ISA gains from that."""
        self.scheme, self._bias, self._is_small = scheme, bias, is_small
        self._num_runs, self._is_nested = GROUP // scheme.run, scheme.scales == "nested"
        self._kinds = ("scales", "minimums")[: 1 + scheme.has_minimums]
        fields = [(kind, _SCALE_TYPES[scheme.scales], (self._num_runs, GROUP)) for kind in self._kinds]
        fields += [
            ("offsets", np.uint8, (int(scheme.has_zero_points), GROUP)),
            ("high", np.uint32, (scheme.bits % 4, GROUP)),
        ]
        self._square = np.dtype([*fields, ("values", np.uint32, (8 if scheme.bits == 8 else 4, GROUP))])
        self.squares_together = SUPERBLOCK // GROUP if self._is_nested else 1
        factors = ("factors", np.float16, (len(self._kinds) * self._is_nested, GROUP))
        self._block = np.dtype([factors, ("squares", self._square, (self.squares_together,))])
        super().__init__(scheme.name, self._block.itemsize // self.squares_together, input_bytes=1)

    def __reduce__(self) -> tuple[Any, ...]:
        return integer_format, (self.scheme,)

    @cached_property
    def widened(self) -> base.WeightFormat:
        scales = "float16" if self.scheme.scales == "float16" else "float32"
        return _bytes(self.scheme.run, scales, self.scheme.has_minimums, self._bias, self._is_small)

    def fill(self, squares: NDArray[np.uint8], weights: Weight) -> None:
        """Floats are quantised."""
        sizes, blocks = squares.shape[:2], self._blocks(squares)
        if not isinstance(weights, Quantized):
            floats = np.zeros((sizes[0] * GROUP, sizes[1] * GROUP), np.float32)
            floats[: len(weights), : weights.shape[1]] = to_float32(weights)
            weights = quantizing.to_int4(floats) if self.scheme.bits == 4 else quantizing.to_int8(floats)

        def put(name: str, array: NDArray[Any], width: int, word: Any = None) -> None:
            target = blocks["squares"][name]
            target[:] = by_column(array, sizes, width, word).reshape(target.shape)

        for number, kind in enumerate(self._kinds):
            own = getattr(weights, kind)
            put(kind, _with_spare_bits(own) if self.scheme.scales == "float32" else own, self._num_runs)
            if self._is_nested:
                factors = getattr(weights, f"{kind[:-1]}_factors")[:, :: SUPERBLOCK // self.scheme.run]
                blocks["factors"][:, :, number] = by_column(factors, blocks.shape, 1)[:, :, 0]
        if weights.zeros is not None:
            put("offsets", np.uint8(self._bias) - weights.zeros, 1)
        values = weights.values + np.uint8(self._shift % 256) if self.scheme.bits == 8 else weights.values
        steps = np.pad(values, ((0, 0), (0, sizes[1] * GROUP - values.shape[1]))).view(np.uint32)
        if self.scheme.bits == 8:
            put("values", steps, TURN_STEPS)
            return
        low = steps & 0x0F0F0F0F
        put("values", low[:, 0::2] | low[:, 1::2] << 4, TURN_STEPS // 2)
        if count := self.scheme.bits - 4:
            high = (steps >> 4 & 0x03030303).reshape(len(steps), -1, 8 // count)
            put("high", np.bitwise_or.reduce(high << np.arange(0, 8, count, dtype=np.uint32), axis=2), count)

    def rows(self, squares: NDArray[np.uint8], panels: NDArray[Any], columns: NDArray[Any]) -> NDArray[np.float32]:
        blocks, scheme, count = self._blocks(squares), self.scheme, self.scheme.bits % 4

        def field(name: str) -> NDArray[Any]:
            return np.asarray(blocks["squares"][name][panels, ..., columns]).reshape(len(panels), -1)

        words = field("values")
        if scheme.bits < 8:
            words = np.stack([words, words >> 4], 2).reshape(len(panels), -1) & 0x0F0F0F0F
        if count:
            high = field("high")[:, :, None] >> np.arange(0, 8, count, dtype=np.uint32)
            words |= (high.reshape(words.shape) & 0x01010101 * (2**count - 1)) << 4
        values = words.view(np.uint8) - np.uint8(self._shift % 256 if scheme.bits == 8 else 0)
        parts: dict[str, Any] = {kind: field(kind) for kind in self._kinds}
        parts |= {"zeros": np.uint8(self._bias) - field("offsets")} if scheme.has_zero_points else {}
        for number, kind in enumerate(self._kinds if self._is_nested else ()):
            own = blocks["factors"][panels, :, number, columns]
            parts[f"{kind[:-1]}_factors"] = own.repeat(SUPERBLOCK // scheme.run, 1)
        return as_floats(Quantized.in_groups(scheme, values, **parts))

    def emit_widen(self, cursor: Cursor, group: Value, out: Value) -> None:
        b, square, wider = cursor.b, self._enter(cursor, group), self.widened
        assert isinstance(wider, IntegerFormat)
        for kind in self._kinds:
            for run in range(self._num_runs):
                for half in cursor.halves:
                    if self.scheme.scales == "float16":
                        values, size = cursor.load(I16, square, half, self._place(kind) + run * GROUP * 2), 2
                    else:
                        values, size = self._floats(cursor, square, kind, run, half), 4
                    emit.store(b, values, out, wider._place(kind) + (2 * run + half) * GROUP // 2 * size)
        base.store_steps(b, self._steps(cursor, square), emit.offset(b, out, wider._place("values")))

    def emit_multiply(
        self, cursor: Cursor, group: Value, inputs: Value, sums: Sums, on_step: Callable[[int], None]
    ) -> None:
        b, square, run_steps = cursor.b, self._enter(cursor, group), TURN_STEPS // self._num_runs
        whole = {cell: cgutils.alloca_once(b, INTS) for cell in sums}
        rows = {row: emit.offset(b, inputs, row * self.group_bytes) for row, _ in sums}
        for step in self._steps(cursor, square):
            on_step(step.number)
            run, within = divmod(step.number, run_steps)
            for (row, half), variable in whole.items():
                start = constant(INTS, 0) if self._is_small else self._start(b, rows[row], run)
                x, dot = _splat(b, I32, rows[row], 4 * step.number), ISA.dot_pairs if self._is_small else ISA.dot_int8
                b.store(dot(b, step.columns[half], x, b.load(variable) if within else start), variable)
            if within == run_steps - 1:
                self._add_run(cursor, square, run, rows, whole, sums)

    def _add_run(
        self, cursor: Cursor, square: Value, run: int, rows: dict[int, Value], whole: Sums, sums: Sums
    ) -> None:
        """An accumulator holds SHIFTER plus its sum, so it can be read as a float with no conversion."""
        b = cursor.b
        for half in dict.fromkeys(half for _, half in sums):
            scale, *minimums = (self._floats(cursor, square, kind, run, half) for kind in self._kinds)
            unshift = b.fmul(scale, constant(FLOATS, -SHIFTER))
            for row, inputs in rows.items():
                shifted, total = b.load(whole[row, half]), b.load(sums[row, half])
                shifted = ISA.add_pairs(b, shifted, self._start(b, inputs, run)) if self._is_small else shifted
                if ISA.has_fma:
                    product = ISA.multiply_add(b, b.bitcast(shifted, FLOATS), scale, unshift)
                else:  # Rounding the shifted product would lose the sum's low bits.
                    product = b.fmul(b.fsub(b.bitcast(shifted, FLOATS), constant(FLOATS, SHIFTER)), scale)
                total = ISA.multiply_add(b, product, _splat(b, F32, inputs, base.INPUT_SCALE), total)
                for minimum in minimums:
                    total = ISA.multiply_add(b, b.fneg(minimum), self._input_sum(b, inputs, run), total)
                b.store(total, sums[row, half])

    def _start(self, b: Builder, inputs: Value, run: int) -> Value:
        if not self._bias:
            return constant(INTS, _SHIFTER_BITS)
        if self._num_runs == 1:
            return _splat(b, I32, inputs, base.INT8_START if self._bias == ISA.int8_bias else base.INT4_START)
        start, times = emit.load(b, I32, inputs, base.HALF_STARTS + 4 * run), self._bias // base.HALF_BIAS
        shifter = I32(_SHIFTER_BITS)
        return emit.splat(b, start if times == 1 else b.add(b.mul(b.sub(start, shifter), I32(times)), shifter))

    def _input_sum(self, b: Builder, inputs: Value, run: int) -> Value:
        if self._num_runs == 1:
            return _splat(b, F32, inputs, base.INPUT_SUM)
        total = b.fsub(F32(SHIFTER), emit.load(b, F32, inputs, base.HALF_STARTS + 4 * run))
        return emit.splat(
            b, b.fmul(b.fmul(total, F32(1 / base.HALF_BIAS)), emit.load(b, F32, inputs, base.INPUT_SCALE))
        )

    def _enter(self, cursor: Cursor, group: Value) -> Value:
        """Passes a superblock's factors, if one begins here. Returns the square's address."""
        if self._is_nested:
            b = cursor.b
            is_first = b.icmp_unsigned("==", b.and_(group, I64(self.squares_together - 1)), I64(0))
            b.store(b.select(is_first, cursor.address, b.load(cursor.superblock)), cursor.superblock)
            cursor.skip(b.select(is_first, I64(self._block["factors"].itemsize), I64(0)))
        return cursor.address

    def _floats(self, cursor: Cursor, square: Value, kind: str, run: int, half: int) -> Value:
        """The scales or the minimums."""
        b, place = cursor.b, self._place(kind) + run * GROUP * self._square[kind].base.itemsize
        if self.scheme.scales == "float32":
            return cursor.load(F32, square, half, place)
        if not self._is_nested:
            return ISA.widen_half(b, cursor.load(I16, square, half, place))
        factors = cursor.load(I16, b.load(cursor.superblock), half, self._kinds.index(kind) * GROUP * 2)
        return b.fmul(b.sitofp(cursor.load(I8, square, half, place), FLOATS), ISA.widen_half(b, factors))

    def _steps(self, cursor: Cursor, square: Value) -> Iterator[InputStep]:
        shifts = {half: self._shifts(cursor, square, half) for half in cursor.halves}
        for number in range(TURN_STEPS):
            columns = {half: self._column(cursor, square, half, number, shift) for half, shift in shifts.items()}
            yield InputStep(I64(0), number, columns)
        cursor.skip(self._square.itemsize)

    def _column(self, cursor: Cursor, square: Value, half: int, step: int, shifts: Value) -> Value:
        b, scheme = cursor.b, self.scheme
        if scheme.bits == 8:
            return cursor.load(I32, square, half, self._place("values") + step * _ROW_BYTES)
        pairs = cursor.load(I32, square, half, self._place("values") + step // 2 * _ROW_BYTES)
        values = b.and_(b.lshr(pairs, constant(INTS, 4 * (step % 2))), constant(INTS, 0x0F0F0F0F))
        if scheme.table:
            return ISA.look_up(b, [level + self._bias for level in (*scheme.table, *[0] * 16)[:16]], values)
        if count := scheme.bits - 4:
            word, bit = divmod(step * count, 8)
            high = cursor.load(I32, square, half, self._place("high") + word * _ROW_BYTES)
            high = b.shl(high, constant(INTS, 4 - bit)) if bit < 4 else b.lshr(high, constant(INTS, bit - 4))
            values = b.or_(values, b.and_(high, constant(INTS, 0x10101010 * (2**count - 1))))
        return b.bitcast(b.add(b.bitcast(values, BYTES), shifts), INTS)

    def _shifts(self, cursor: Cursor, square: Value, half: int) -> Value:
        """What is added to each unpacked byte."""
        if not self.scheme.has_zero_points:
            return constant(BYTES, self._shift)
        offsets = cursor.load(I8, square, half, self._place("offsets"))
        return emit.pick(cursor.b, offsets, (byte // 4 for byte in range(base.VECTOR_BYTES)))

    @property
    def _shift(self) -> int:
        return self._bias - self.scheme.zero

    def _place(self, name: str) -> int:
        assert self._square.fields
        return int(self._square.fields[name][1])

    def _blocks(self, squares: NDArray[np.uint8]) -> NDArray[Any]:
        return squares.reshape(len(squares), -1).view(self._block)


@cache
def integer_format(scheme: Scheme) -> IntegerFormat:
    """Takes the smallest bias for which the activations have a start."""
    lowest, highest = -15 if scheme.has_zero_points else int(scheme.levels.min()), int(scheme.levels.max())
    small_bias = ISA.int4_bias if scheme.run == GROUP else base.HALF_BIAS
    bias = 0 if lowest >= 0 or not ISA.int8_bias else small_bias if max(-lowest, highest + 1) <= small_bias else 128
    is_small = ISA.sums_in_pairs and (highest + bias) * scheme.run <= 32 * GROUP
    return IntegerFormat(scheme, bias, is_small)


@cache
def _bytes(run: Any, scales: Any, has_minimums: bool, bias: int, is_small: bool) -> IntegerFormat:
    """The widened formats, which many schemes share."""
    if (run, scales, has_minimums, bias, is_small) == (GROUP, "float16", False, ISA.int8_bias, False):
        return INT8
    name = f"bytes_{run}_{scales}_{has_minimums:d}_{bias}_{is_small:d}"
    return IntegerFormat(Scheme(name, 8, bias, run=run, scales=scales, has_minimums=has_minimums), bias, is_small)


def _splat(b: Builder, kind: Any, address: Value, displacement: int) -> Value:
    return emit.splat(b, emit.load(b, kind, address, displacement))


def _with_spare_bits(scales: NDArray[Any]) -> NDArray[np.float32]:
    """Rounds away the last two bits, so that the product with SHIFTER is exact."""
    bits = np.ascontiguousarray(to_float32(scales)).view(np.uint32)
    return np.asarray((bits + 2 & ~np.uint32(3)).view(np.float32))


INT8, INT4, MXFP4 = map(integer_format, (quantized.INT8, quantized.INT4, quantized.MXFP4))
