"""Picks the instruction set that kernels are generated for. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES override the host."""

from numba.core.registry import cpu_target

from headrace.kernels.cpu.isa.arm import Arm
from headrace.kernels.cpu.isa.avx2 import Avx2
from headrace.kernels.cpu.isa.avx512 import Avx512
from headrace.kernels.cpu.isa.portable import Portable

TARGET: tuple[str, str, str] = cpu_target.target_context.codegen().magic_tuple()  # Triple, CPU, features.
_FEATURES = frozenset(feature[1:] for feature in TARGET[2].split(",") if feature.startswith("+"))

ISA: Portable = next(form(_FEATURES) for form in (Avx512, Avx2, Arm, Portable) if form.needs <= _FEATURES)
