"""The machine's roofline: loops that only read memory, or only multiply, on the engine's threads."""

import mmap
import time
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import cgutils

from headrace.kernels.cpu import emit
from headrace.kernels.cpu.emit import FLOATS, INTS, LANES, Builder, Value
from headrace.kernels.cpu.formats import BF16_DOT, WeightFormat
from headrace.kernels.cpu.isa import ISA
from headrace.kernels.cpu.program import Counts, Operation, Per, Program, Threads, record
from headrace.kernels.cpu.vectors import filled, instruction, load, store
from headrace.planning.machine import allowed_cpus

_ARGUMENTS = record("memory", "size")
_NUM_ITERATIONS = 2_000_000


def reader(num_bytes: int) -> Callable[[], float]:
    """Returns a function that measures bytes read a second. Each thread sums its own part of a buffer of huge pages."""
    pages = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    pages.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(pages, np.float32, num_bytes // 4)
    memory[:] = np.arange(len(memory), dtype=np.float32)

    def read(op: Any, task: int, num_rows: int, scratch: int) -> None:
        low, high = filled(0.0), filled(0.0)
        for i in range(task * op.size, (task + 1) * op.size, 2 * LANES):
            low, high = low + load(op.memory, i), high + load(op.memory, i + LANES)
        store(scratch, 0, low + high)

    return _rate(read, memory, len(memory) // allowed_cpus() // 1024 * 1024, 4)


def multiplier(form: WeightFormat) -> Callable[[], float]:
    """Returns a function that measures multiply-adds a second, with the matmul's own instruction, in registers."""
    combine = ISA.dot_int8 if form.is_integer else ISA.dot_bfloat16 if form == BF16_DOT else ISA.multiply_add
    kind, num_sums = INTS if form.is_integer else FLOATS, min(12, ISA.accumulators)

    @instruction(types.none, types.int64, types.int64)
    def multiply_loop(b: Builder, memory: Value, count: Value) -> None:
        sums = [cgutils.alloca_once_value(b, emit.load(b, kind, memory, 64 * index)) for index in range(num_sums)]
        with cgutils.for_range(b, count):
            factor = emit.load(b, kind, memory, 64 * num_sums)
            for accumulator in sums:  # Each sum is also an operand, or LLVM would multiply only once.
                b.store(combine(b, b.load(accumulator), factor, b.load(accumulator)), accumulator)
        for number, accumulator in enumerate(sums):
            emit.store(b, b.load(accumulator), memory, 64 * number)

    def multiply(op: Any, task: int, num_rows: int, scratch: int) -> None:
        multiply_loop(op.memory, op.size)

    return _rate(multiply, np.zeros(1024, np.float32), _NUM_ITERATIONS, num_sums * LANES * 4 // form.input_bytes)


def _rate(function: Any, memory: Any, size: int, weight: int) -> Callable[[], float]:
    signature = types.void(numba.from_dtype(_ARGUMENTS), types.int64, types.int64, types.int64)
    task, threads = (numba.cfunc(signature)(function), _ARGUMENTS), Threads(allowed_cpus())
    program = Program([Operation(task, {"memory": memory, "size": size}, threads.count, Per.STEP, 64)], threads)

    def measure() -> float:
        start = time.perf_counter()
        program.run(Counts(1))
        return threads.count * size * weight / (time.perf_counter() - start)

    return measure
