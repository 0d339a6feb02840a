"""Gives kernels a vector of LANES float32 values, with arithmetic operators that also take scalars."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from headrace.kernels.cpu import emit
from headrace.kernels.cpu.emit import FLOATS, INTS, LANES, Builder, Value
from headrace.kernels.cpu.isa import ISA
from headrace.kernels.cpu.jit import helper


class _VectorType(types.Type):
    pass


VECTOR = _VectorType("Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


def instruction(result: Any, *parameters: Any) -> Callable[[Callable[..., Value]], Any]:
    """Makes `emitter(builder, *values)` callable from kernels. A scalar given for a vector fills every lane."""

    def define(emitter: Callable[..., Value]) -> Any:
        def typer(_: Any, *given: Any) -> Any:
            def generate(context: Any, b: Builder, _: Any, packed: Any) -> Value:
                values = []
                for index, (actual, wanted) in enumerate(zip(given, parameters, strict=True)):
                    value = b.extract_value(packed[0], index)
                    if wanted is VECTOR and actual != VECTOR:
                        values.append(emit.splat(b, context.cast(b, value, actual, types.float32)))
                    else:
                        values.append(context.cast(b, value, actual, wanted))
                return emitter(b, *values) or context.get_dummy_value()

            return result(types.StarArgTuple.from_types(given)), generate

        typer.__name__ = emitter.__name__
        return intrinsic(typer)

    return define


def _define_operator(python_operator: Any, llvm_name: str) -> None:
    apply = instruction(VECTOR, VECTOR, VECTOR)(lambda b, x, y: getattr(b, llvm_name)(x, y))
    overload(python_operator)(lambda x, y: (lambda x, y: apply(x, y)) if VECTOR in (x, y) else None)


for _pair in ((operator.add, "fadd"), (operator.sub, "fsub"), (operator.mul, "fmul"), (operator.truediv, "fdiv")):
    _define_operator(*_pair)

maximum = instruction(VECTOR, VECTOR, VECTOR)(emit.larger)
minimum = instruction(VECTOR, VECTOR, VECTOR)(emit.smaller)
multiply_add = instruction(VECTOR, VECTOR, VECTOR, VECTOR)(ISA.multiply_add)


@instruction(VECTOR, VECTOR)
def filled(b: Builder, value: Value) -> Value:
    return value


@instruction(VECTOR)
def lane_numbers(b: Builder) -> Value:
    return ir.Constant(FLOATS, [float(lane) for lane in range(LANES)])


@instruction(VECTOR, types.int64, types.int64)
def load(b: Builder, address: Value, index: Value) -> Value:
    """Loads LANES floats, from element `index` on."""
    return emit.load(b, FLOATS, emit.offset(b, address, index, 4))


@instruction(types.none, types.int64, types.int64, VECTOR)
def store(b: Builder, address: Value, index: Value, value: Value) -> None:
    emit.store(b, value, emit.offset(b, address, index, 4))


@instruction(types.float32, VECTOR)
def total(b: Builder, value: Value) -> Value:
    return emit.fold(b, value, b.fadd)


@instruction(types.float32, VECTOR)
def largest(b: Builder, value: Value) -> Value:
    return emit.fold(b, value, lambda x, y: emit.larger(b, x, y))


@instruction(VECTOR, VECTOR, VECTOR, VECTOR, VECTOR)
def if_at_least(b: Builder, x: Value, bound: Value, then: Value, otherwise: Value) -> Value:
    return b.select(b.fcmp_ordered(">=", x, bound), then, otherwise)


@instruction(VECTOR, VECTOR)
def _low_bits_as_exponent(b: Builder, value: Value) -> Value:
    return b.bitcast(b.shl(b.bitcast(value, INTS), emit.constant(INTS, 23)), FLOATS)


@helper
def exp(x: Any) -> Any:
    """e**x to about 2e-7. Exactly 1 at 0, and exactly 0 below -87."""
    bounded = minimum(88.0, maximum(-87.0, x))
    # Adding 1.5 * 2**23 rounds to a whole number, and leaves it in the low bits with float32's exponent bias.
    shifter = np.float32(12582912 + 127)
    shifted = multiply_add(bounded, 1.44269504, shifter)
    whole = shifted - shifter
    rest = multiply_add(whole, 2.12194440e-4, multiply_add(whole, -0.693359375, bounded))  # ln 2 in two parts.
    series = filled(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = multiply_add(series, rest, coefficient)
    return if_at_least(-87.0, x, 0.0, series * _low_bits_as_exponent(shifted))


@helper
def exp_to_zero(x: Any) -> Any:
    """`exp` for x <= 0, in fewer instructions, to about 4e-7 where that counts. Exactly 0 below -88."""
    powers = maximum(-127.0, x * 1.44269504)  # Its rounding grows with x, where the result no longer matters.
    shifter = np.float32(12582912 + 127)
    shifted = powers + shifter
    rest, series = powers - (shifted - shifter), filled(0.0013264727)
    for coefficient in (0.009671513, 0.055507336, 0.24022242, 0.693147, 1.0):
        series = multiply_add(series, rest, coefficient)
    return series * _low_bits_as_exponent(shifted)


@helper
def rough_exp(x: Any) -> Any:
    """`exp_to_zero` to 1e-4, for results that are then rounded to 7 bits."""
    bounded, shifter = maximum(-88.0, x), np.float32(12582912 + 127)
    shifted = multiply_add(bounded, 1.44269504, shifter)
    rest, series = multiply_add(bounded, 1.44269504, shifter - shifted), filled(0.05500893)
    for coefficient in (0.24221097, 0.69328293, 1.0):
        series = multiply_add(series, rest, coefficient)
    return series * _low_bits_as_exponent(shifted)


@helper
def sigmoid(x: Any) -> Any:
    return 1.0 / (1.0 + exp(0.0 - x))


@helper
def capped(x: Any, cap: Any) -> Any:
    """cap * tanh(x / cap)"""
    return cap - (cap + cap) / (exp(x * (np.float32(2) / cap)) + 1.0)
