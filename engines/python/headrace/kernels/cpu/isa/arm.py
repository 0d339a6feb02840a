"""64-bit Arm with `sdot`: Graviton 2 and later, Ampere, Apple."""

from collections.abc import Sequence

from llvmlite import ir

from headrace.kernels.cpu import emit
from headrace.kernels.cpu.emit import I8, I32, Builder, Value, vector
from headrace.kernels.cpu.isa.portable import NativeHalves

_BYTES = vector(I8, 16)
_YIELD = I32(1)


class Arm(NativeHalves):
    name = "Arm"
    needs = frozenset({"neon", "dotprod"})

    def dot_int8(self, b: Builder, weights: Value, inputs: Value, total: Value) -> Value:
        def dot(w: Value, x: Value, sums: Value) -> Value:
            operands = b.bitcast(w, _BYTES), b.bitcast(x, _BYTES)
            return emit.call(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, *operands)

        return emit.by_registers(b, 4, dot, weights, inputs, total)

    def look_up(self, b: Builder, table: Sequence[int], indices: Value) -> Value:
        def shuffle(part: Value) -> Value:
            operands = ir.Constant(_BYTES, [*table]), b.bitcast(part, _BYTES)
            return b.bitcast(emit.call(b, "llvm.aarch64.neon.tbl1.v16i8", _BYTES, *operands), part.type)

        return emit.by_registers(b, 4, shuffle, indices)

    def pause(self, b: Builder) -> None:
        emit.call(b, "llvm.aarch64.hint", ir.VoidType(), _YIELD)
