"""x86 with sixteen 256-bit registers."""

from llvmlite import ir

from headrace.kernels.cpu import emit
from headrace.kernels.cpu.emit import I8, I16, I32, INTS, Builder, Value, vector
from headrace.kernels.cpu.isa.portable import NativeHalves

_BYTES, _PAIRS = vector(I8, 32), vector(I16, 16)


class Avx2(NativeHalves):
    name = "AVX2"
    needs = frozenset({"avx2", "fma", "f16c"})
    accumulators = 6
    float_rows = 6
    int8_bias = 128  # x86 multiplies unsigned bytes by signed ones.
    int4_bias = 16
    sums_in_pairs = True

    def dot_int8(self, b: Builder, weights: Value, inputs: Value, total: Value) -> Value:
        return self.add_pairs(b, self.dot_pairs(b, weights, inputs, emit.constant(INTS, 0)), total)

    def dot_pairs(self, b: Builder, weights: Value, inputs: Value, pairs: Value) -> Value:
        def dot(w: Value, x: Value, sums: Value) -> Value:
            products = emit.call(b, "llvm.x86.avx2.pmadd.ub.sw", _PAIRS, b.bitcast(w, _BYTES), b.bitcast(x, _BYTES))
            return b.bitcast(b.add(b.bitcast(sums, _PAIRS), products), sums.type)

        return emit.by_registers(b, 8, dot, weights, inputs, pairs)

    def add_pairs(self, b: Builder, pairs: Value, total: Value) -> Value:
        def add(each: Value) -> Value:
            ones = emit.constant(_PAIRS, 1)
            return emit.call(b, "llvm.x86.avx2.pmadd.wd", vector(I32, 8), b.bitcast(each, _PAIRS), ones)

        return b.add(total, emit.by_registers(b, 8, add, pairs))

    def pause(self, b: Builder) -> None:
        emit.call(b, "llvm.x86.sse2.pause", ir.VoidType())
