"""Plain vector code, for any CPU that LLVM knows. The other instruction sets override parts of it."""

from collections.abc import Sequence

from llvmlite import ir

from headrace.kernels.cpu import emit
from headrace.kernels.cpu.emit import BYTES, FLOATS, I8, I16, I32, INTS, LANES, SHORTS, Builder, Value, constant, vector

_REBIAS = 2.0**112  # Between the exponents of float16 and of float32.


class Portable:
    name = "portable"
    needs: frozenset[str] = frozenset()
    accumulators = 4  # Vectors that the microkernel can keep in registers.
    float_rows = 4  # Rows in a tile (BLIS's MR).
    int8_rows = 4
    int8_bias = 0  # Added to every int8 weight when it is packed.
    int4_bias = 0  # Added to every int4 weight when it is unpacked.
    sums_in_pairs = False  # Whether `dot_int8` adds neighbouring byte products in 16 bits, as `pmaddubsw` does.
    has_fma = False  # Whether `multiply_add` is sure to round only once.
    has_bfloat16_dot = False
    expands_bytes = False  # Whether `emit.load_expanded` is one instruction.
    prefetches_in_order = False  # Whether the hardware prefetcher reads one stream faster than software reads eight.

    def __init__(self, features: frozenset[str]) -> None:
        """`features` are LLVM's names for what the CPU has."""

    def multiply_add(self, b: Builder, x: Value, y: Value, total: Value) -> Value:
        return emit.call(b, f"llvm.fmuladd.v{LANES}f32", FLOATS, x, y, total)

    def dot_int8(self, b: Builder, weights: Value, inputs: Value, total: Value) -> Value:
        """Adds to each 32-bit lane of `total` the dot product of that lane's four bytes."""
        wide = [b.sext(b.bitcast(side, vector(I8, 4 * LANES)), vector(I16, 4 * LANES)) for side in (weights, inputs)]
        products = b.sext(b.mul(*wide), vector(I32, 4 * LANES))
        for byte in range(4):
            total = b.add(total, emit.pick(b, products, range(byte, 4 * LANES, 4)))
        return total

    def dot_pairs(self, b: Builder, weights: Value, inputs: Value, pairs: Value) -> Value:
        """As `dot_int8`, for the two bytes in each 16-bit half of a lane. Only where `sums_in_pairs`."""
        raise NotImplementedError

    def add_pairs(self, b: Builder, pairs: Value, total: Value) -> Value:
        """Adds both halves of each lane to `total`."""
        raise NotImplementedError

    def look_up(self, b: Builder, table: Sequence[int], indices: Value) -> Value:
        """Replaces each byte, which is below 16, with that entry of the table."""
        indices, found = b.bitcast(indices, BYTES), constant(BYTES, table[0])
        for index, entry in enumerate(table[1:], start=1):
            found = b.select(b.icmp_unsigned("==", indices, constant(BYTES, index)), constant(BYTES, entry), found)
        return b.bitcast(found, INTS)

    def round_to_bytes(self, b: Builder, floats: Value) -> Value:
        """Two vectors' worth of floats from 0 to 127."""
        shifted = b.fadd(floats, constant(floats.type, 1.5 * 2**23))
        return b.trunc(b.bitcast(shifted, vector(I32, 2 * LANES)), vector(I8, 2 * LANES))

    def dot_bfloat16(self, b: Builder, weights: Value, inputs: Value, total: Value) -> Value:
        """As `dot_int8`, for each lane's two bfloat16 values. Only where `has_bfloat16_dot`."""
        raise NotImplementedError

    # Both conversions avoid LLVM's `half`, which on some CPUs calls a runtime library that the JIT lacks.
    def widen_half(self, b: Builder, shorts: Value) -> Value:
        bits = b.zext(shorts, INTS)
        sign = b.shl(b.and_(bits, constant(INTS, 0x8000)), constant(INTS, 16))
        size = b.shl(b.and_(bits, constant(INTS, 0x7FFF)), constant(INTS, 13))
        return b.fmul(b.bitcast(b.or_(sign, size), FLOATS), constant(FLOATS, _REBIAS))

    def narrow_half(self, b: Builder, floats: Value) -> Value:
        """The values must be within float16's range."""
        bits = b.bitcast(b.fmul(floats, constant(FLOATS, 1 / _REBIAS)), INTS)
        sign = b.and_(b.lshr(bits, constant(INTS, 16)), constant(INTS, 0x8000))
        size = b.lshr(b.add(b.and_(bits, constant(INTS, 0x7FFFFFFF)), constant(INTS, 0x1000)), constant(INTS, 13))
        return b.trunc(b.or_(sign, size), SHORTS)

    def pause(self, b: Builder) -> None:
        """Tells the core that it is in a spin loop."""


class NativeHalves(Portable):
    """For CPUs with float16 conversion instructions, which all have fused multiply-adds too."""

    has_fma = True

    def widen_half(self, b: Builder, shorts: Value) -> Value:
        return b.fpext(b.bitcast(shorts, vector(ir.HalfType())), FLOATS)

    def narrow_half(self, b: Builder, floats: Value) -> Value:
        return b.bitcast(b.fptrunc(floats, vector(ir.HalfType())), SHORTS)
