"""Shorthand for writing LLVM vector code."""

from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

Builder = Any
Value = Any

LANES = 16
"""Every vector has this many lanes. LLVM splits it over narrower registers."""

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32 = ir.FloatType()
FLOATS, INTS, SHORTS = (ir.VectorType(element, LANES) for element in (F32, I32, I16))
BYTES = ir.VectorType(I8, 4 * LANES)


def vector(element: Any, count: int = LANES) -> Any:
    return ir.VectorType(element, count)


def constant(kind: Any, value: float) -> Value:
    return ir.Constant(kind, [value] * kind.count)


def call(b: Builder, name: str, result: Any, *arguments: Value) -> Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), arguments)


def call_address(b: Builder, function: Value, *integers: Value) -> None:
    signature = ir.FunctionType(ir.VoidType(), [I64] * len(integers))
    b.call(b.inttoptr(function, signature.as_pointer()), integers)


def align_stack(b: Builder) -> None:
    """LLVM would otherwise spill vectors across cache lines, which costs the microkernel a tenth of its speed."""
    slot = cgutils.alloca_once(b, FLOATS)
    slot.align = 4 * LANES
    b.asm(ir.FunctionType(ir.VoidType(), [slot.type]), "", "r", [slot], side_effect=True)


def pinned(b: Builder, value: Value) -> Value:
    """An optimisation barrier: forces `value` into an x86 vector register, so LLVM cannot reassociate sums over it."""
    return b.asm(ir.FunctionType(value.type, [value.type]), "", "=x,0", [value], side_effect=True)


def offset(b: Builder, address: Value, index: Value | int, stride: Value | int = 1) -> Value:
    """address + index * stride. Addresses are 64-bit integers."""
    index, stride = (I64(term) if isinstance(term, int) else term for term in (index, stride))
    return b.add(address, b.mul(index, stride))


def load(b: Builder, kind: Any, address: Value, displacement: int = 0) -> Value:
    return b.load(_pointer(b, kind, address, displacement), align=1)


def load_expanded(b: Builder, address: Value, mask: Value, other: int) -> Value:
    """An expanding load: consecutive bytes fill the lanes that `mask` sets, and `other` fills the rest."""
    operands = _pointer(b, I8, address, 0), b.bitcast(mask, vector(I1, BYTES.count)), constant(BYTES, other)
    return call(b, f"llvm.masked.expandload.v{BYTES.count}i8", BYTES, *operands)


def store(b: Builder, value: Value, address: Value, displacement: int = 0) -> None:
    b.store(value, _pointer(b, value.type, address, displacement), align=1)


def prefetch(b: Builder, address: Value, cache_level: int = 1) -> None:
    read, locality, data = I32(0), I32(4 - cache_level), I32(1)
    call(b, "llvm.prefetch.p0", ir.VoidType(), _pointer(b, I8, address, 0), read, locality, data)


def pick(b: Builder, value: Value, lanes: Iterable[int], more: Value | None = None) -> Value:
    """A shuffle: the given lanes of `value` concatenated with `more`."""
    lanes = list(lanes)
    return b.shuffle_vector(value, value if more is None else more, ir.Constant(vector(I32, len(lanes)), lanes))


def by_registers(b: Builder, num_lanes: int, function: Callable[..., Value], *values: Value) -> Value:
    """Applies `function` register by register, for an instruction that takes only `num_lanes` lanes."""
    firsts = range(0, LANES, num_lanes)
    parts = [function(*(pick(b, value, range(first, first + num_lanes)) for value in values)) for first in firsts]
    while len(parts) > 1:
        parts = [pick(b, x, range(2 * x.type.count), y) for x, y in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def splat(b: Builder, scalar: Value) -> Value:
    empty = ir.Constant(vector(scalar.type), ir.Undefined)
    return pick(b, b.insert_element(empty, scalar, I32(0)), [0] * LANES)


def fold(b: Builder, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """A horizontal reduction by halving, which fixes the order of the operations."""
    while (half := value.type.count // 2) > 0:
        value = combine(pick(b, value, range(half)), pick(b, value, range(half, 2 * half)))
    return b.extract_element(value, I32(0))


def larger(b: Builder, x: Value, y: Value) -> Value:
    """The maximum, or `y` if either is NaN."""
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def smaller(b: Builder, x: Value, y: Value) -> Value:
    return b.select(b.fcmp_ordered("<", x, y), x, y)


def _pointer(b: Builder, kind: Any, address: Value, displacement: int) -> Value:
    return b.bitcast(b.gep(b.inttoptr(address, I8.as_pointer()), [I64(displacement)]), kind.as_pointer())
