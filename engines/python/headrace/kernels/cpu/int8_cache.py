"""The int8 KV cache: how its keys and values are rotated, quantised and multiplied.

Every scale belongs to one token, so a token's bits never depend on the tokens after it. A key has a scale for each
GROUP dimensions, which makes a block's keys a panel of plain int8 weights. A value has one scale, which goes into its
attention weight, since the PV matmul sums over tokens.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from headrace.kernels.cpu import emit
from headrace.kernels.cpu.emit import F32, FLOATS, I8, I16, I32, INTS, LANES, Builder, Value, constant
from headrace.kernels.cpu.formats import GROUP, INT8, SHIFTER, WeightFormat
from headrace.kernels.cpu.formats.base import INPUT_SCALE, TURN_STEPS, Cursor, Sums
from headrace.kernels.cpu.isa import ISA
from headrace.kernels.cpu.jit import helper
from headrace.kernels.cpu.memory import as_floats
from headrace.kernels.cpu.vectors import VECTOR, filled, instruction, largest, load, maximum, minimum, store

SQUARE_BYTES = INT8.square_bytes
_SCALES_BYTES = 2 * GROUP  # A square begins with a float16 for each token.
_STEP_BYTES = 4 * GROUP
_LARGEST = 127 * 65504.0


class _Values(WeightFormat):
    """Signed bytes. The attention weights are never negative, so they take the place of x86's unsigned operand."""

    @property
    def widened(self) -> WeightFormat:
        return self

    def emit_multiply(
        self, cursor: Cursor, group: Value, inputs: Value, sums: Sums, on_step: Callable[[int], None]
    ) -> None:
        b, square = cursor.b, cursor.address
        whole = {cell: cgutils.alloca_once_value(b, constant(INTS, 0)) for cell in sums}
        for step in range(TURN_STEPS):
            on_step(step)
            columns = {
                half: cursor.load(I32, square, half, _SCALES_BYTES + step * _STEP_BYTES) for half in cursor.halves
            }
            for (row, half), variable in whole.items():
                weights = emit.splat(b, emit.load(b, I32, inputs, row * self.group_bytes + 4 * step))
                b.store(ISA.dot_int8(b, weights, columns[half], b.load(variable)), variable)
        for (row, half), variable in sums.items():
            scale = emit.splat(b, emit.load(b, F32, inputs, row * self.group_bytes + INPUT_SCALE))
            b.store(ISA.multiply_add(b, b.sitofp(b.load(whole[row, half]), FLOATS), scale, b.load(variable)), variable)
        cursor.skip(self.square_bytes)

    def _unused(self, *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError("Only `put_value` writes this format, and only the matmul reads it.")

    fill = rows = emit_widen = _unused


VALUES = _Values("int8_values", SQUARE_BYTES, input_bytes=1)


@helper
def rotate(head: int, size: int) -> None:
    """A Hadamard transform of each GROUP dimensions. It spreads outliers, keeps dot products, and undoes itself."""
    for i in range(0, size, GROUP):
        low, high = _butterflies(load(head, i)), _butterflies(load(head, i + LANES))
        store(head, i, (low + high) * GROUP**-0.5)
        store(head, i + LANES, (low - high) * GROUP**-0.5)


@helper
def put_key(squares: int, slot: int, key: int, size: int) -> None:
    """Both this and `put_value` overwrite their input."""
    rotate(key, size)
    for group in range(size // GROUP):
        square, own = squares + group * SQUARE_BYTES, key + group * GROUP * 4
        inverse = _put_scale(square + 2 * slot, _peak(own, GROUP))
        for half in range(2):
            first = square + _SCALES_BYTES + half * LANES // 4 * _STEP_BYTES + 4 * slot
            _put_key_words(first, _bounded(load(own, half * LANES) * inverse))


@helper
def put_value(squares: int, slot: int, value: int, size: int) -> None:
    rotate(value, size)
    inverse = _put_scale(squares + 2 * slot, _peak(value, size))
    for i in range(0, size, LANES):
        first = squares + i // GROUP * SQUARE_BYTES + _SCALES_BYTES + slot // 4 * _STEP_BYTES + i % GROUP * 4 + slot % 4
        _put_value_bytes(first, _bounded(load(value, i) * inverse))


@helper
def value_scales(values: int) -> Any:
    return _load_halves(values), _load_halves(values + 2 * LANES)


@helper
def put_attention_weights(out: int, weights: int) -> None:
    """Packs one query's weights for a block as 0 to 127. `out` has the largest of them in the place of its scale."""
    peak = as_floats(out + INPUT_SCALE)[0] + np.float32(1e-30)
    inverse = np.float32(127) / peak
    _put_weight_bytes(out, load(weights, 0) * inverse, load(weights, LANES) * inverse, peak * np.float32(1 / 127))


@helper
def _peak(values: int, count: int) -> Any:
    peaks = filled(0.0)
    for i in range(0, count, LANES):
        peaks = maximum(maximum(load(values, i), 0.0 - load(values, i)), peaks)
    return largest(minimum(peaks, _LARGEST))


@helper
def _bounded(levels: Any) -> Any:
    return minimum(maximum(levels, -127.0), 127.0)


@instruction(VECTOR, VECTOR)
def _butterflies(b: Builder, values: Value) -> Value:
    for distance in (1, 2, 4, 8):
        signs = ir.Constant(FLOATS, [-1.0 if lane & distance else 1.0 for lane in range(LANES)])
        values = ISA.multiply_add(b, values, signs, emit.pick(b, values, (lane ^ distance for lane in range(LANES))))
    return values


@instruction(VECTOR, types.int64, VECTOR)
def _put_scale(b: Builder, address: Value, peak: Value) -> Value:
    """Returns the inverse of the scale as it was stored."""
    halves = ISA.narrow_half(b, b.fmul(peak, constant(FLOATS, 0.9999 / 127)))
    emit.store(b, b.extract_element(halves, I32(0)), address)
    return b.fdiv(constant(FLOATS, 1), b.fadd(ISA.widen_half(b, halves), constant(FLOATS, 1e-30)))


@instruction(VECTOR, types.int64)
def _load_halves(b: Builder, address: Value) -> Value:
    return ISA.widen_half(b, emit.load(b, emit.vector(I16), address))


@instruction(types.none, types.int64, VECTOR)
def _put_key_words(b: Builder, address: Value, levels: Value) -> None:
    words = b.bitcast(_as_bytes(b, levels, ISA.int8_bias), emit.vector(I32, LANES // 4))
    for step in range(LANES // 4):
        emit.store(b, b.extract_element(words, I32(step)), address, step * _STEP_BYTES)


@instruction(types.none, types.int64, VECTOR)
def _put_value_bytes(b: Builder, address: Value, levels: Value) -> None:
    """Byte by byte, since other threads write the neighbouring tokens."""
    values = _as_bytes(b, levels)
    for lane in range(LANES):
        emit.store(b, b.extract_element(values, I32(lane)), address, 4 * lane)


@instruction(types.none, types.int64, VECTOR, VECTOR, types.float32)
def _put_weight_bytes(b: Builder, address: Value, low: Value, high: Value, scale: Value) -> None:
    emit.store(b, ISA.round_to_bytes(b, emit.pick(b, low, range(GROUP), high)), address)
    emit.store(b, scale, address, INPUT_SCALE)


def _as_bytes(b: Builder, levels: Value, bias: int = 0) -> Value:
    count = levels.type.count
    shifted = b.bitcast(b.fadd(levels, constant(levels.type, SHIFTER + bias)), emit.vector(I32, count))
    return b.trunc(shifted, emit.vector(I8, count))
