"""The layouts in which a matrix product reads its operands.

Weights lie in panels of GROUP output columns. A panel is a run of GROUP x GROUP squares, one for each group of
GROUP inputs. A square is [step][column][input within the step], and an int8 square ends with a bfloat16 scale
for each column. Inputs are [row tile][group][row within the tile][the group's values], and an int8 group ends with
its float32 scale and the int32 that cancels the weights' bias.
"""

from dataclasses import dataclass
from typing import Any

from numba import types
from numba.extending import intrinsic

from headrace.kernels.cpu import emit
from headrace.kernels.cpu.emit import F32, FLOATS, I8, I32, INTS, LANES, SHORTS, Builder, Value, constant
from headrace.kernels.cpu.isa import ISA
from headrace.kernels.cpu.vectors import VECTOR

GROUP = 2 * LANES


@dataclass(frozen=True, slots=True)
class Format:
    name: str
    weight_bytes: int
    step_inputs: int  # Inputs whose weights lie side by side in a column.
    input_bytes: int

    @property
    def square_bytes(self) -> int:
        return GROUP * GROUP * self.weight_bytes + (2 * GROUP if self.name == "int8" else 0)

    @property
    def group_bytes(self) -> int:
        return GROUP * self.input_bytes + (8 if self.name == "int8" else 0)

    @property
    def tile_rows(self) -> int:
        return ISA.int8_rows if self.name == "int8" else ISA.float_rows


FP32 = Format("fp32", weight_bytes=4, step_inputs=1, input_bytes=4)
FP16 = Format("fp16", weight_bytes=2, step_inputs=1, input_bytes=4)
BF16 = Format("bf16", weight_bytes=2, step_inputs=2, input_bytes=4)
BF16_DOT = Format("bf16_dot", weight_bytes=2, step_inputs=2, input_bytes=2)
INT8 = Format("int8", weight_bytes=1, step_inputs=4, input_bytes=1)
FORMATS = {each.name: each for each in (FP32, FP16, BF16, BF16_DOT, INT8)}


@intrinsic(prefer_literal=True)
def sizes(_: Any, name: Any) -> Any:
    """For kernels: a format's tile_rows, group_bytes and square_bytes, as constants."""
    form = FORMATS[name.literal_value]
    values = [emit.I64(size) for size in (form.tile_rows, form.group_bytes, form.square_bytes)]
    result = types.UniTuple(types.int64, len(values))
    return result(name), lambda context, b, *_: context.make_tuple(b, result, values)


@intrinsic(prefer_literal=True)
def put_inputs(_: Any, name: Any, inputs: Any, num_groups: Any, row: Any, group: Any, low: Any, high: Any) -> Any:
    """Writes one group of one row, given as two vectors, where a product in the named format will read it."""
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

    # Compared as integers, so that a NaN wins and reaches the result through the scale.
    magnitudes = [b.and_(b.bitcast(half, INTS), constant(INTS, 0x7FFFFFFF)) for half in halves]
    peak = b.fadd(b.bitcast(emit.fold(b, larger(*magnitudes), larger), F32), F32(1e-30))
    inverse = emit.splat(b, b.fdiv(F32(127), peak))
    shifter = constant(FLOATS, 12582912.0)  # Adding 1.5 * 2**23 rounds, and leaves the integer in the low bits.
    shifted = [b.bitcast(b.fadd(b.fmul(half, inverse), shifter), INTS) for half in halves]
    whole = [b.sub(each, b.bitcast(shifter, INTS)) for each in shifted]
    emit.store(b, b.fmul(peak, F32(1 / 127)), address, GROUP)
    emit.store(b, b.mul(emit.fold(b, b.add(*whole), b.add), I32(-ISA.int8_bias)), address, GROUP + 4)
    return [b.trunc(each, emit.vector(I8)) for each in whole]
