"""x86 with sixteen 256-bit registers."""

from collections.abc import Sequence
from functools import partial

from llvmlite import ir

from headrace.kernels.cpu import emit
from headrace.kernels.cpu.emit import I8, I16, I32, Builder, Value, vector
from headrace.kernels.cpu.isa.portable import NativeHalves

_BYTES, _PAIRS, _WORDS = vector(I8, 32), vector(I16, 16), vector(I32, 8)


class Avx2(NativeHalves):
    name = "AVX2"
    needs = frozenset({"avx2", "fma", "f16c"})
    accumulators = 6
    float_rows = 6
    int8_bias = 128  # x86 multiplies unsigned bytes by signed ones.
    int4_bias = 16
    sums_in_pairs = True

    def dot_int8(self, b: Builder, weights: Value, inputs: Value, total: Value) -> Value:
        return self.add_pairs(b, emit.by_registers(b, 8, partial(_multiply, b), weights, inputs), total)

    def dot_pairs(self, b: Builder, weights: Value, inputs: Value, pairs: Value) -> Value:
        def dot(w: Value, x: Value, sums: Value) -> Value:
            return _add(b, b.bitcast(sums, _PAIRS), b.bitcast(_multiply(b, w, x), _PAIRS))

        return emit.by_registers(b, 8, dot, weights, inputs, pairs)

    def add_pairs(self, b: Builder, pairs: Value, total: Value) -> Value:
        def add(part: Value, sums: Value) -> Value:
            ones = emit.constant(_PAIRS, 1)
            return _add(b, sums, emit.call(b, "llvm.x86.avx2.pmadd.wd", _WORDS, b.bitcast(part, _PAIRS), ones))

        return emit.by_registers(b, 8, add, pairs, total)

    def look_up(self, b: Builder, table: Sequence[int], indices: Value) -> Value:
        def shuffle(part: Value) -> Value:
            operands = ir.Constant(_BYTES, [*table] * 2), b.bitcast(part, _BYTES)
            return b.bitcast(emit.call(b, "llvm.x86.avx2.pshuf.b", _BYTES, *operands), _WORDS)

        return emit.by_registers(b, 8, shuffle, indices)

    def round_to_bytes(self, b: Builder, floats: Value) -> Value:
        parts = (emit.pick(b, floats, range(first, first + 8)) for first in range(0, 32, 8))
        words = [emit.call(b, "llvm.x86.avx.cvt.ps2dq.256", _WORDS, part) for part in parts]
        pairs = [emit.call(b, "llvm.x86.avx2.packssdw", _PAIRS, *words[first : first + 2]) for first in (0, 2)]
        packed = b.bitcast(emit.call(b, "llvm.x86.avx2.packsswb", _BYTES, *pairs), _WORDS)
        return b.bitcast(emit.pick(b, packed, (0, 4, 1, 5, 2, 6, 3, 7)), _BYTES)  # Packing works in 128-bit lanes.

    def pause(self, b: Builder) -> None:
        emit.call(b, "llvm.x86.sse2.pause", ir.VoidType())


def _multiply(b: Builder, weights: Value, inputs: Value) -> Value:
    operands = b.bitcast(weights, _BYTES), b.bitcast(inputs, _BYTES)
    return b.bitcast(emit.call(b, "llvm.x86.avx2.pmadd.ub.sw", _PAIRS, *operands), _WORDS)


def _add(b: Builder, sums: Value, more: Value) -> Value:
    """Unpinned, LLVM would add a whole square as a tree, which does not fit in the registers."""
    return b.bitcast(emit.pinned(b, b.add(sums, more)), _WORDS)
