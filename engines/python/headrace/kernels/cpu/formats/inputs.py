"""Packed activations: [row tile][group][row within the tile][the group's values].

An int8 group ends with its float32 scale and sum, and the starts of the int32 accumulators.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from headrace.kernels.cpu import emit
from headrace.kernels.cpu.emit import F32, FLOATS, I8, I32, INTS, LANES, SHORTS, Builder, Value, constant
from headrace.kernels.cpu.formats import base
from headrace.kernels.cpu.formats.base import FORMATS, GROUP, SHIFTER, WeightFormat
from headrace.kernels.cpu.isa import ISA
from headrace.kernels.cpu.memory import allocate, round_up
from headrace.kernels.cpu.vectors import VECTOR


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
    scale, (low, high) = b.fmul(peak, F32(1 / 127)), (emit.fold(b, half, b.add) for half in whole)
    total = b.add(low, high)
    emit.store(b, scale, address, base.INPUT_SCALE)
    emit.store(b, b.fmul(b.sitofp(total, F32), scale), address, base.INPUT_SUM)
    # An accumulator that starts here cancels the weights' bias, and can be read as a float with no conversion.
    starts = [(base.INT8_START, total, ISA.int8_bias), (base.INT4_START, total, ISA.int4_bias)]
    starts += [(base.HALF_STARTS, low, base.HALF_BIAS), (base.HALF_STARTS + 4, high, base.HALF_BIAS)]
    for place, summed, bias in starts:
        emit.store(b, b.sub(b.bitcast(F32(SHIFTER), I32), b.mul(summed, I32(bias))), address, place)
    return [b.trunc(values, emit.vector(I8)) for values in whole]
