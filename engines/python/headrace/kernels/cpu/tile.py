"""Generates the one matrix product, which serves the linear layers and both halves of attention.

Each output is a sum in input order, in a register of its own. So its bits do not depend on the other rows.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from headrace.kernels.cpu import emit
from headrace.kernels.cpu.emit import F32, FLOATS, I32, I64, INTS, LANES, SHORTS, Builder, Value, constant
from headrace.kernels.cpu.formats import BF16, BF16_DOT, FORMATS, FP16, GROUP, INT8, Format
from headrace.kernels.cpu.isa import ISA

_LINE_BYTES = 64
Sums = dict[tuple[int, int], Value]  # Variables, by row and by half of the panel.


class _Operands(NamedTuple):
    inputs: Value
    panel: Value
    num_groups: Value
    start: Value
    start_stride: Value
    out: Value
    out_stride: Value
    ahead: Value
    ahead_stride: Value


@intrinsic(prefer_literal=True)
def multiply_tile(_: Any, name: Any, num_rows: Any, operands: Any) -> Any:
    """out = start + inputs @ panel, for up to `tile_rows` rows and GROUP columns.

    `operands` is a tuple of _Operands' fields: addresses, and strides in bytes from row to row. The product also
    prefetches from `ahead`, which moves on by `ahead_stride` bytes for each cache line of weights that it reads.
    """
    form = FORMATS[name.literal_value]

    def generate(context: Any, b: Builder, _: Any, arguments: Any) -> Value:
        given = _Operands(*cgutils.unpack_tuple(b, arguments[2]))
        end = b.append_basic_block()
        switch = b.switch(arguments[1], end)
        for rows in range(1, form.tile_rows + 1):
            case = b.append_basic_block()
            switch.add_case(I64(rows), case)
            b.position_at_end(case)
            for halves in [(0, 1)] if 2 * rows <= ISA.accumulators else [(0,), (1,)]:
                _multiply(b, form, given, rows, halves)
            b.branch(end)
        b.position_at_end(end)
        return context.get_dummy_value()

    return types.none(name, types.int64, types.UniTuple(types.int64, len(_Operands._fields))), generate


def _multiply(b: Builder, form: Format, given: _Operands, rows: int, halves: tuple[int, ...]) -> None:
    sums: Sums = {}
    for row in range(rows):
        for half in halves:
            first = emit.load(b, FLOATS, emit.offset(b, given.start, row, given.start_stride), half * LANES * 4)
            sums[row, half] = cgutils.alloca_once_value(b, first)
    with cgutils.for_range(b, given.num_groups) as group:
        here = given._replace(
            inputs=emit.offset(b, given.inputs, group.index, form.tile_rows * form.group_bytes),
            panel=emit.offset(b, given.panel, group.index, form.square_bytes),
            ahead=emit.offset(b, given.ahead, b.mul(group.index, given.ahead_stride), form.square_bytes // _LINE_BYTES),
        )
        (_add_int8_square if form is INT8 else _add_float_square)(b, form, here, sums)
    for (row, half), variable in sums.items():
        emit.store(b, b.load(variable), emit.offset(b, given.out, row, given.out_stride), half * LANES * 4)


def _steps(b: Builder, form: Format, square: _Operands) -> Iterator[tuple[Value, Value]]:
    """Emits the loop over a square. Yields, inside it, the addresses of a step's inputs and weights."""
    step_bytes = GROUP * form.step_inputs * form.weight_bytes
    with cgutils.for_range(b, I64(GROUP // form.step_inputs)) as step:
        for line in range(num_lines := step_bytes // _LINE_BYTES):
            emit.prefetch(
                b, emit.offset(b, square.ahead, emit.offset(b, I64(line), step.index, num_lines), square.ahead_stride)
            )
        inputs = emit.offset(b, square.inputs, step.index, form.step_inputs * form.input_bytes)
        yield inputs, emit.offset(b, square.panel, step.index, step_bytes)


def _add_float_square(b: Builder, form: Format, square: _Operands, sums: Sums) -> None:
    combine, scalar = (ISA.dot_bfloat16, I32) if form is BF16_DOT else (ISA.multiply_add, F32)
    for inputs, weights in _steps(b, form, square):
        for part in range(2 if form is BF16 else 1):
            columns = {half: _load_weights(b, form, weights, half, part) for half in {half for _, half in sums}}
            for (row, half), variable in sums.items():
                x = emit.splat(b, emit.load(b, scalar, inputs, row * form.group_bytes + 4 * part))
                b.store(combine(b, columns[half], x, b.load(variable)), variable)


def _load_weights(b: Builder, form: Format, address: Value, half: int, part: int) -> Value:
    if form is FP16:
        return ISA.widen_half(b, emit.load(b, SHORTS, address, half * LANES * 2))
    lanes = emit.load(b, INTS, address, half * LANES * 4)
    if form is BF16:
        lanes = b.and_(lanes, constant(INTS, -0x10000)) if part else b.shl(lanes, constant(INTS, 16))
    return b.bitcast(lanes, FLOATS)


def _add_int8_square(b: Builder, form: Format, square: _Operands, sums: Sums) -> None:
    whole: Sums = {}
    for row, half in sums:
        correction = emit.load(b, I32, square.inputs, row * form.group_bytes + GROUP + 4) if ISA.int8_bias else I32(0)
        whole[row, half] = cgutils.alloca_once_value(b, emit.splat(b, correction))
    for inputs, weights in _steps(b, form, square):
        for (row, half), variable in whole.items():
            x = emit.splat(b, emit.load(b, I32, inputs, row * form.group_bytes))
            b.store(ISA.dot_int8(b, emit.load(b, INTS, weights, half * LANES * 4), x, b.load(variable)), variable)
    emit.prefetch(b, emit.offset(b, square.ahead, GROUP * GROUP // _LINE_BYTES, square.ahead_stride))
    for (row, half), variable in sums.items():
        column_scales = emit.widen_bfloat16(b, emit.load(b, SHORTS, square.panel, GROUP * GROUP + half * LANES * 2))
        row_scale = emit.splat(b, emit.load(b, F32, square.inputs, row * form.group_bytes + GROUP))
        product = b.sitofp(b.load(whole[row, half]), FLOATS)
        b.store(ISA.multiply_add(b, product, b.fmul(column_scales, row_scale), b.load(variable)), variable)
