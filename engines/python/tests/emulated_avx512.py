"""A script: runs the checks of `matmuls.py` with AVX-512's packing and tiles, on a CPU that need not have it.

Its own instructions are spelt out in plain vector code. The real ones are compiled, but not run.
"""

import llvmlite.binding as llvm
from llvmlite import ir

from headrace.kernels.cpu import emit, isa
from headrace.kernels.cpu.emit import BYTES, I32, I64, LANES, vector


class SpeltOut(isa.Avx512):
    look_up = isa.Portable.look_up

    def dot_int8(self, b, weights, inputs, total):
        wide = vector(I32, 4 * LANES)
        products = b.mul(b.zext(b.bitcast(weights, BYTES), wide), b.sext(b.bitcast(inputs, BYTES), wide))
        for byte in range(4):
            total = b.add(total, emit.pick(b, products, range(byte, 4 * LANES, 4)))
        return total


def listing(emitter, form):
    function = ir.Function(module := ir.Module(), ir.FunctionType(ir.VoidType(), [I64] * 11), "tile")
    emitter(builder := ir.IRBuilder(function.append_basic_block()), form, *function.args)
    builder.ret_void()
    machine = llvm.Target.from_triple("x86_64-linux-gnu").create_target_machine("znver4")
    return machine.emit_assembly(llvm.parse_assembly(str(module)))


if __name__ == "__main__":
    isa.ISA = SpeltOut(frozenset({"avx512vbmi2"}))  # Before the kernels are imported, since they read it then.
    import matmuls
    from headrace.kernels.cpu import tile
    from headrace.kernels.cpu.formats import PRUNED, floats, integers

    matmuls.check_all()
    matmuls.check_pruned(0.5)
    tile.ISA = floats.ISA = integers.ISA = isa.Avx512(frozenset({"avx512vbmi2"}))
    assert "vpexpandb" in listing(tile.emit_multiply, PRUNED)
    assert "vpdpbusd" in listing(tile.emit_multiply, matmuls.format_of(matmuls.quantized("IQ4_XS", 32, 256).scheme))
