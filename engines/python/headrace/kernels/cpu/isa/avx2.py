"""x86 with sixteen 256-bit registers."""

from llvmlite import ir

from headrace.kernels.cpu import emit
from headrace.kernels.cpu.emit import FLOATS, I1, I8, I16, I32, LANES, SHORTS, Builder, Value, vector
from headrace.kernels.cpu.isa.portable import Portable

_HALVES = vector(ir.HalfType())


class Avx2(Portable):
    name = "AVX2"
    needs = frozenset({"avx2", "fma", "f16c"})
    accumulators = 6
    float_rows = 6
    int8_rows = 4

    def dot_int8(self, b: Builder, weights: Value, inputs: Value, total: Value) -> Value:
        bytes_, pairs = vector(I8, 32), vector(I16, 16)
        # Every lane of `inputs` is the same, so one half serves for both.
        x = b.bitcast(emit.pick(b, inputs, range(8)), bytes_)
        sums = []
        for lanes in (range(8), range(8, LANES)):
            w = b.bitcast(emit.pick(b, weights, lanes), bytes_)
            # The instruction wants one unsigned side. |w| times x with w's sign cannot saturate.
            size = emit.call(b, "llvm.abs.v32i8", bytes_, w, I1(0))
            signed = emit.call(b, "llvm.x86.avx2.psign.b", bytes_, x, w)
            products = emit.call(b, "llvm.x86.avx2.pmadd.ub.sw", pairs, size, signed)
            sums.append(emit.call(b, "llvm.x86.avx2.pmadd.wd", vector(I32, 8), products, emit.constant(pairs, 1)))
        return b.add(total, emit.pick(b, sums[0], range(LANES), sums[1]))

    def widen_half(self, b: Builder, shorts: Value) -> Value:
        return b.fpext(b.bitcast(shorts, _HALVES), FLOATS)

    def narrow_half(self, b: Builder, floats: Value) -> Value:
        return b.bitcast(b.fptrunc(floats, _HALVES), SHORTS)

    def pause(self, b: Builder) -> None:
        emit.call(b, "llvm.x86.sse2.pause", ir.VoidType())
