"""x86 with thirty-two 512-bit registers and VNNI."""

from llvmlite import ir

from headrace.kernels.cpu import emit
from headrace.kernels.cpu.emit import FLOATS, I8, INTS, LANES, Builder, Value, vector
from headrace.kernels.cpu.isa.avx2 import Avx2


class _BFloat(ir.Type):  # llvmlite has no class for this LLVM type.
    def _to_string(self) -> str:
        return "bfloat"


_BYTES, _BFLOATS = vector(I8, 4 * LANES), vector(_BFloat(), 2 * LANES)


class Avx512(Avx2):
    name = "AVX-512"
    needs = Avx2.needs | {"avx512f", "avx512bw", "avx512vnni"}
    accumulators = 16
    float_rows = 8
    int8_rows = 8
    int8_bias = 128  # VNNI multiplies unsigned bytes by signed ones.

    def __init__(self, features: frozenset[str]) -> None:
        self.has_bfloat16_dot = "avx512bf16" in features

    def dot_int8(self, b: Builder, weights: Value, inputs: Value, total: Value) -> Value:
        operands = b.bitcast(weights, _BYTES), b.bitcast(inputs, _BYTES)
        return emit.call(b, "llvm.x86.avx512.vpdpbusd.512", INTS, total, *operands)

    def dot_bfloat16(self, b: Builder, weights: Value, inputs: Value, total: Value) -> Value:
        operands = b.bitcast(weights, _BFLOATS), b.bitcast(inputs, _BFLOATS)
        return emit.call(b, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *operands)
