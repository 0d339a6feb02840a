"""The packed layouts of a matmul's weights and activations.

Weights are packed in panels of GROUP output columns. A panel is a sequence of squares: the GROUP x GROUP weights that
meet one group of GROUP inputs. A square is [step][column][input within the step], where a step is the few inputs whose
weights share a word, as VNNI needs them. A quantised square begins with a float16 scale for each column, followed by:
- int8: the values.
- int4: an offset byte for each column (the ISA's bias less the zero point); then the values, two steps to a byte.
- mxfp4: the values, as in int4. Each is an index into FP4_LEVELS.
- pruned: a bitmask of the int8 square's nonzero values; then those values.

Activations (`Inputs`) are [row tile][group][row within the tile][the group's values]. An int8 group ends with its
float32 scale, and the int32 accumulators' initial values for int8 and for int4 weights.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from headrace.kernels.cpu import emit
from headrace.kernels.cpu.emit import F32, FLOATS, I8, I32, INTS, LANES, SHORTS, Builder, Value, constant
from headrace.kernels.cpu.isa import ISA
from headrace.kernels.cpu.memory import allocate, round_up
from headrace.kernels.cpu.vectors import VECTOR

GROUP = 2 * LANES
SQUARE = GROUP * GROUP
SCALES_BYTES = 2 * GROUP
INPUT_SCALE, INT8_START, INT4_START = GROUP, GROUP + 4, GROUP + 8  # Byte offsets in a group of int8 activations.

SHIFTER = 12582912.0
"""1.5 * 2**23. Adding it rounds a float to an integer, and leaves that integer in the float's low bits."""


@dataclass(frozen=True, slots=True)
class WeightFormat:
    name: str
    header_bytes: int  # Of each square: the scales, and the offsets or the bitmask.
    values_bytes: int  # Of each square. For pruned weights, an estimate at 50% sparsity.
    step_inputs: int  # Inputs whose weights lie side by side in a column.
    input_bytes: int

    @property
    def square_bytes(self) -> int:
        return self.header_bytes + self.values_bytes

    @property
    def is_integer(self) -> bool:
        return self.input_bytes == 1

    @property
    def has_nibbles(self) -> bool:
        return self.step_inputs == 8

    @property
    def group_bytes(self) -> int:
        return GROUP * self.input_bytes + (12 if self.is_integer else 0)

    @property
    def tile_rows(self) -> int:
        return ISA.int8_rows if self.is_integer else ISA.float_rows

    @property
    def wide(self) -> "WeightFormat":
        """The format that these weights are unpacked (widened) to for multiplying. It takes the same activations."""
        return {4: FP32, 2: BF16_DOT, 1: INT8}[self.input_bytes]


FP32 = WeightFormat("fp32", 0, 4 * SQUARE, step_inputs=1, input_bytes=4)
FP16 = WeightFormat("fp16", 0, 2 * SQUARE, step_inputs=1, input_bytes=4)
BF16 = WeightFormat("bf16", 0, 2 * SQUARE, step_inputs=2, input_bytes=4)
BF16_DOT = WeightFormat("bf16_dot", 0, 2 * SQUARE, step_inputs=2, input_bytes=2)
INT8 = WeightFormat("int8", SCALES_BYTES, SQUARE, step_inputs=4, input_bytes=1)
INT4 = WeightFormat("int4", SCALES_BYTES + GROUP, SQUARE // 2, step_inputs=8, input_bytes=1)
MXFP4 = WeightFormat("mxfp4", SCALES_BYTES, SQUARE // 2, step_inputs=8, input_bytes=1)
PRUNED = WeightFormat("pruned", SCALES_BYTES + SQUARE // 8, SQUARE // 2, step_inputs=4, input_bytes=1)
FORMATS = {form.name: form for form in (FP32, FP16, BF16, BF16_DOT, INT8, INT4, MXFP4, PRUNED)}


class Inputs:
    """A buffer of packed activations for a matmul, which `put_inputs` writes."""

    def __init__(self, form: WeightFormat, max_rows: int, num_groups: int) -> None:
        self.form, self.max_rows, self.num_groups = form.wide, round_up(max_rows, form.tile_rows), num_groups
        self.data = allocate((self.max_rows, num_groups, form.group_bytes), np.uint8)


@intrinsic(prefer_literal=True)
def put_inputs(_: Any, name: Any, inputs: Any, num_groups: Any, row: Any, group: Any, low: Any, high: Any) -> Any:
    """Packs one group of one row, given as two vectors, for a matmul in the named format. It quantises if needed."""
    form = FORMATS[name.literal_value]

    def generate(context: Any, b: Builder, _: Any, arguments: Any) -> Value:
        _, inputs, num_groups, row, group, *halves = arguments
        tile, within = b.udiv(row, emit.I64(form.tile_rows)), b.urem(row, emit.I64(form.tile_rows))
        index = emit.offset(b, within, emit.offset(b, group, tile, num_groups), form.tile_rows)
        address = emit.offset(b, inputs, index, form.group_bytes)
        encoded = {4: _as_is, 2: _round_to_bfloat16, 1: _quantize}[form.input_bytes](b, halves, address)
        for half, values in enumerate(encoded):
            emit.store(b, values, address, half * LANES * form.input_bytes)
        return context.get_dummy_value()

    return types.none(name, *[types.int64] * 4, VECTOR, VECTOR), generate


def _as_is(b: Builder, halves: list[Value], address: Value) -> list[Value]:
    return halves


def _round_to_bfloat16(b: Builder, halves: list[Value], address: Value) -> list[Value]:
    rounded = []
    for bits in (b.bitcast(half, INTS) for half in halves):
        to_even = b.and_(b.lshr(bits, constant(INTS, 16)), constant(INTS, 1))
        rounded.append(b.trunc(b.lshr(b.add(b.add(bits, constant(INTS, 0x7FFF)), to_even), constant(INTS, 16)), SHORTS))
    return rounded


def _quantize(b: Builder, halves: list[Value], address: Value) -> list[Value]:
    def larger(x: Value, y: Value) -> Value:
        return b.select(b.icmp_signed(">", x, y), x, y)

    def magnitude(values: Value) -> Value:  # Compared as integers, so that a NaN wins and reaches the scale.
        return b.and_(b.bitcast(values, INTS), constant(INTS, 0x7FFFFFFF))

    peaks = larger(*map(magnitude, halves))
    if ISA.sums_in_pairs:  # The sum of two neighbouring byte products must fit in 16 bits.
        evens, odds = (emit.pick(b, halves[0], range(first, GROUP, 2), halves[1]) for first in (0, 1))
        peaks = larger(peaks, magnitude(b.fadd(evens, odds)))
    peak = b.fadd(b.bitcast(emit.fold(b, peaks, larger), F32), F32(1e-30))
    inverse, shifter = emit.splat(b, b.fdiv(F32(127), peak)), constant(FLOATS, SHIFTER)
    shifted = [b.bitcast(b.fadd(b.fmul(half, inverse), shifter), INTS) for half in halves]
    whole = [b.sub(bits, b.bitcast(shifter, INTS)) for bits in shifted]
    emit.store(b, b.fmul(peak, F32(1 / 127)), address, INPUT_SCALE)
    total = emit.fold(b, b.add(*whole), b.add)
    # An accumulator that starts here cancels the weights' bias, and can be read as a float with no conversion.
    for place, bias in ((INT8_START, ISA.int8_bias), (INT4_START, ISA.int4_bias)):
        emit.store(b, b.sub(b.bitcast(F32(SHIFTER), I32), b.mul(total, I32(bias))), address, place)
    return [b.trunc(values, emit.vector(I8)) for values in whole]
