"""x86 with thirty-two 512-bit registers and VNNI."""

from collections.abc import Sequence

from llvmlite import ir

from headrace.kernels.cpu import emit
from headrace.kernels.cpu.emit import BYTES, FLOATS, INTS, LANES, Builder, Value, vector
from headrace.kernels.cpu.isa.avx2 import Avx2


class _BFloat(ir.Type):  # llvmlite has no class for this LLVM type.
    def _to_string(self) -> str:
        return "bfloat"


_BFLOATS = vector(_BFloat(), 2 * LANES)


class Avx512(Avx2):
    name = "AVX-512"
    needs = Avx2.needs | {"avx512f", "avx512bw", "avx512vnni"}
    accumulators = 16
    float_rows = 8
    int8_rows = 8
    int4_bias = 128
    sums_in_pairs = False

    def __init__(self, features: frozenset[str]) -> None:
        self.has_bfloat16_dot = "avx512bf16" in features
        self.expands_bytes = "avx512vbmi2" in features
        self.prefetches_in_order = "sse4a" in features  # Only AMD has it, so this is Zen 4 or later.

    def dot_int8(self, b: Builder, weights: Value, inputs: Value, total: Value) -> Value:
        operands = b.bitcast(weights, BYTES), b.bitcast(inputs, BYTES)
        return emit.call(b, "llvm.x86.avx512.vpdpbusd.512", INTS, total, *operands)

    def look_up(self, b: Builder, table: Sequence[int], indices: Value) -> Value:
        operands = ir.Constant(BYTES, [*table] * 4), b.bitcast(indices, BYTES)
        return b.bitcast(emit.call(b, "llvm.x86.avx512.pshuf.b.512", BYTES, *operands), INTS)

    def dot_bfloat16(self, b: Builder, weights: Value, inputs: Value, total: Value) -> Value:
        operands = b.bitcast(weights, _BFLOATS), b.bitcast(inputs, _BFLOATS)
        return emit.call(b, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *operands)
