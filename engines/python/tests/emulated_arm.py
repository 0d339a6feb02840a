"""A script: runs the checks of `matmuls.py` with tiles that are compiled for Arm, on an emulator.

The packing is the portable one, which is Arm's too. The emulator works on this process's own memory.
"""

import ctypes
import struct

import llvmlite.binding as llvm
import numpy as np
import unicorn
from llvmlite import ir
from unicorn import arm64_const as arm

import matmuls
from headrace.kernels.cpu import tile
from headrace.kernels.cpu.emit import I64
from headrace.kernels.cpu.formats import FORMATS, floats, integers
from headrace.kernels.cpu.isa import ISA
from headrace.kernels.cpu.isa.arm import Arm

CODE, CONSTANTS, STACK, PAGE = 0x100000, 0x180000, 0x80000, 4096
PAGE_OF, PLACE_IN_PAGE = 275, 299  # Kinds of relocation.
faults, listings = [], []


def linked(sections):
    code = np.frombuffer(sections[b".text"], np.uint32).copy()
    for place, kind, _, addend in struct.iter_unpack("<QIIq", sections.get(b".rela.text", b"")):
        pages = (CONSTANTS - CODE) // PAGE - place // PAGE
        code[place // 4] |= {PAGE_OF: (pages & 3) << 29 | pages >> 2 << 5, PLACE_IN_PAGE: addend >> 4 << 10}[kind]
    return code.tobytes()


class Emulated:
    """Stands where a compiled callback would."""

    def __init__(self, emitter, form, num_operands):
        function = ir.Function(module := ir.Module(), ir.FunctionType(ir.VoidType(), [I64] * num_operands), "tile")
        emitter(builder := ir.IRBuilder(function.append_basic_block()), form, *function.args)
        builder.ret_void()
        machine = llvm.Target.from_triple("aarch64-linux-gnu").create_target_machine("neoverse-n1", codemodel="small")
        parsed, passes = (
            llvm.parse_assembly(str(module)),
            llvm.create_pass_builder(machine, llvm.PipelineTuningOptions(2)),
        )
        passes.getModulePassManager().run(parsed, passes)
        listings.append(machine.emit_assembly(parsed))
        built = llvm.ObjectFileRef.from_data(machine.emit_object(parsed))
        sections = {each.name(): each.data() for each in built.sections()}
        self._cpu = unicorn.Uc(unicorn.UC_ARCH_ARM64, unicorn.UC_MODE_ARM)
        self._cpu.ctl_set_cpu_model(arm.UC_CPU_ARM64_MAX)
        self._cpu.mem_map(PAGE, 2 * CODE)
        self._cpu.mem_write(CODE, linked(sections))
        self._cpu.mem_write(CONSTANTS, sections.get(b".rodata.cst16", b"\0"))
        self._cpu.hook_add(unicorn.UC_HOOK_MEM_UNMAPPED, self._share_page)
        self._callback = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * num_operands)(self._run)
        self.address = ctypes.cast(self._callback, ctypes.c_void_p).value

    def _share_page(self, cpu, access, address, size, value, data):
        cpu.mem_map_ptr(address & -PAGE, PAGE, unicorn.UC_PROT_READ | unicorn.UC_PROT_WRITE, address & -PAGE)
        return True

    def _run(self, *operands):
        for number, value in enumerate(operands[:8]):
            self._cpu.reg_write(arm.UC_ARM64_REG_X0 + number, value)
        self._cpu.mem_write(STACK, struct.pack(f"<{len(operands[8:])}q", *operands[8:]))
        self._cpu.reg_write(arm.UC_ARM64_REG_SP, STACK)
        self._cpu.reg_write(arm.UC_ARM64_REG_LR, PAGE)
        try:
            self._cpu.emu_start(CODE, PAGE)
        except unicorn.UcError as error:
            faults.append(error)


if __name__ == "__main__":
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    assert all(
        getattr(ISA, name) == getattr(Arm, name) for name in ("float_rows", "int8_rows", "int8_bias", "int4_bias")
    )
    tile.ISA = floats.ISA = integers.ISA = Arm(frozenset())
    tile._tile = tile.cache(lambda name: Emulated(tile.emit_multiply, FORMATS[name], 11))
    tile._pair_tile = tile.cache(lambda name: Emulated(tile.emit_multiply, FORMATS[name], 13))
    tile._widener = tile.cache(lambda name: Emulated(tile.emit_widen, FORMATS[name], 3))
    for form in matmuls.FORMS:
        matmuls.check(form, 64, 96, 18)
    for kind in [*matmuls.TELLING_KINDS, "MXFP4"]:
        matmuls.check(kind, 64, 256, 26)
    assert not faults, faults
    assert any("sdot" in each for each in listings)
