"""A script: runs the checks of `matmuls.py` with AVX-512's packing and tiles, on a CPU that need not have it.

Its own instructions are spelt out in AVX2's. The real ones are compiled, but not run.
"""

import llvmlite.binding as llvm
from llvmlite import ir

from headrace.kernels.cpu import isa
from headrace.kernels.cpu.emit import I64, INTS, constant


class SpeltOut(isa.Avx512):
    look_up = isa.Avx2.look_up

    def dot_int8(self, b, weights, inputs, total):
        """AVX2's would saturate, so it gets each weight's low seven bits, and then its highest."""
        low, high = (b.and_(weights, constant(INTS, mask)) for mask in (0x7F7F7F7F, -0x7F7F7F80))
        return isa.Avx2.dot_int8(self, b, high, inputs, isa.Avx2.dot_int8(self, b, low, inputs, total))


def listing(emitter, form):
    function = ir.Function(module := ir.Module(), ir.FunctionType(ir.VoidType(), [I64] * 11), "tile")
    emitter(builder := ir.IRBuilder(function.append_basic_block()), form, *function.args)
    builder.ret_void()
    machine = llvm.Target.from_triple("x86_64-linux-gnu").create_target_machine("znver4")
    return machine.emit_assembly(llvm.parse_assembly(str(module)))


if __name__ == "__main__":
    isa.ISA = SpeltOut(frozenset({"sse4a"}))  # Before the kernels are imported, since they read it then.
    import matmuls
    from headrace.kernels.cpu import tile
    from headrace.kernels.cpu.formats import PRUNED, floats, integers

    for each in ["Q8_0", "Q4_K", "IQ4_XS", floats.FP16]:
        matmuls.check(each, 64, 512, 40)
    tile.ISA = floats.ISA = integers.ISA = isa.Avx512(frozenset({"avx512vbmi2"}))
    assert "vpexpandb" in listing(tile.emit_multiply, PRUNED)
    assert "vpdpbusd" in listing(tile.emit_multiply, matmuls.format_of(matmuls.quantized("IQ4_XS", 32, 256).scheme))
