"""Generates the matmul microkernel, which serves the linear layers and attention's QK and PV matmuls.

It computes a tile: up to `tile_rows` rows by one panel, or by a pair of panels. Each output has its own accumulator,
summed in input order, so its bits do not depend on the other rows, on where a panel is cut, or on widening.
"""

import itertools
from collections.abc import Iterator
from functools import cache, partial
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from headrace.kernels.cpu import emit, formats
from headrace.kernels.cpu.emit import F32, FLOATS, I32, I64, INTS, Builder, Value, constant
from headrace.kernels.cpu.formats import BF16_DOT, FORMATS, SHIFTER, WeightFormat
from headrace.kernels.cpu.isa import ISA
from headrace.kernels.cpu.jit import callback
from headrace.kernels.cpu.squares import TURN_STEPS, VECTOR_BYTES, Squares, turns_in
from headrace.kernels.cpu.streams import LINE_BYTES, NUM_STREAMS
from headrace.kernels.cpu.vectors import instruction

TILE_FIELDS = ("tile", "pair_tile", "widener", "many_rows", "tile_rows", "group_bytes")
_FEW_TILES = 6  # Up to this many row tiles a matmul is memory-bound, and widening the weights first would not pay.

Sums = dict[tuple[int, int], Value]  # Accumulators, by row and by half of the panel.


class Operands(NamedTuple):
    """The microkernel's arguments: counts, addresses, and row strides in bytes."""

    num_rows: Value
    inputs: Value
    panel: Value
    num_groups: Value
    start: Value
    start_stride: Value
    out: Value
    out_stride: Value
    streams: Value  # The table of prefetch streams.
    ahead: Value  # The byte offset in each stream at which prefetching starts.
    pace: Value  # Bytes of each stream to prefetch for each group of inputs.


class Second(NamedTuple):
    """Byte offsets from a pair's first panel to its second: of the weights, and of `start` and `out`."""

    panel: Value
    out: Value


multiply_tile = instruction(types.none, *[types.int64] * (1 + len(Operands._fields)))(emit.call_address)
"""`multiply_tile(op.tile, *Operands)`: out = start + inputs @ panel, for up to `tile_rows` rows and GROUP columns."""

multiply_pair = instruction(types.none, *[types.int64] * (3 + len(Operands._fields)))(emit.call_address)
"""`multiply_pair(op.pair_tile, *Operands, *Second)`: the same for two widened panels, which share each input load.

It prefetches little, since it runs only from `many_rows` rows on, where many tiles share the prefetching.
"""

widen = instruction(types.none, *[types.int64] * 4)(emit.call_address)
"""`widen(op.widener, panel, num_groups, out)`: unpacks squares into the wide format."""


def tile_arguments(form: WeightFormat) -> dict[str, int]:
    """The values of TILE_FIELDS."""
    is_quickest = form.has_nibbles and ISA.sums_in_pairs
    many_rows = 1 << 30 if is_quickest else _FEW_TILES * form.tile_rows + 1
    widener = 0 if form == form.wide else _widener(form.name).address
    values = _tile(form.name).address, _pair_tile(form.wide.name).address, widener, many_rows
    return dict(zip(TILE_FIELDS, (*values, form.tile_rows, form.group_bytes), strict=True))


@cache
def _tile(name: str) -> Any:
    def tile(a: int, b: int, c: int, d: int, e: int, f: int, g: int, h: int, i: int, j: int, k: int) -> None:
        _generated(name, "multiply", (a, b, c, d, e, f, g, h, i, j, k))

    return callback(tile, types.void(*[types.int64] * 11))


@cache
def _pair_tile(name: str) -> Any:
    def pair(
        a: int, b: int, c: int, d: int, e: int, f: int, g: int, h: int, i: int, j: int, k: int, m: int, n: int
    ) -> None:
        _generated(name, "multiply", (a, b, c, d, e, f, g, h, i, j, k, m, n))

    return callback(pair, types.void(*[types.int64] * 13))


@cache
def _widener(name: str) -> Any:
    def widener(panel: int, num_groups: int, out: int) -> None:
        _generated(name, "widen", (panel, num_groups, out))

    return callback(widener, types.void(*[types.int64] * 3))


@intrinsic(prefer_literal=True)
def _generated(_: Any, name: Any, what: Any, integers: Any) -> Any:
    form, emitter = FORMATS[name.literal_value], {"multiply": emit_multiply, "widen": emit_widen}[what.literal_value]

    def generate(context: Any, b: Builder, _: Any, arguments: Any) -> Value:
        emitter(b, form, *cgutils.unpack_tuple(b, arguments[2]))
        return context.get_dummy_value()

    return types.none(name, what, integers), generate


def emit_widen(b: Builder, form: WeightFormat, panel: Value, num_groups: Value, out: Value) -> None:
    squares, header_bytes = Squares(b, form, panel, range(2)), form.wide.header_bytes
    with cgutils.for_range(b, num_groups) as group:
        square = emit.offset(b, out, group.index, form.wide.square_bytes)
        if header_bytes:
            emit.store(b, emit.load(b, INTS, squares.address), square)
        for step in squares.steps():
            for half, values in step.columns.items():
                emit.store(b, values, step.address(b, square, 2 * VECTOR_BYTES), header_bytes + half * VECTOR_BYTES)


def emit_multiply(b: Builder, form: WeightFormat, *operands: Value) -> None:
    """Emits the microkernel, unrolled for each number of rows. `operands` are Operands, and for a pair also Second."""
    given, more = Operands(*operands[: len(Operands._fields)]), operands[len(Operands._fields) :]
    emit.align_stack(b)
    end = b.append_basic_block()
    switch = b.switch(given.num_rows, end)
    for num_rows in range(1, form.tile_rows + 1):
        case = b.append_basic_block()
        switch.add_case(I64(num_rows), case)
        b.position_at_end(case)
        for rows, halves in _passes(form, num_rows, is_pair=bool(more)):
            _multiply(b, form, given, Second(*more) if more else None, rows, halves)
        b.branch(end)
    b.position_at_end(end)


def _passes(form: WeightFormat, num_rows: int, is_pair: bool) -> Iterator[tuple[range, range]]:
    """Splits a tile into passes whose accumulators fit in the registers. Wide passes save costly input broadcasts."""
    height, width = num_rows, 2 if 2 * num_rows <= ISA.accumulators else 1
    if is_pair and ISA.accumulators >= 4 * 4:
        height, width = ISA.accumulators // 4, 4
    for half in range(0, 4 if is_pair else 2, width):
        for row in range(0, num_rows, height):
            yield range(row, min(num_rows, row + height)), range(half, half + width)


def _multiply(
    b: Builder, form: WeightFormat, given: Operands, second: Second | None, rows: range, halves: range
) -> None:
    def place(first: Value, stride: Value, row: int, half: int) -> Value:
        own = emit.offset(b, first, half // 2, second.out if second else 0)
        return emit.offset(b, emit.offset(b, own, row, stride), half % 2 * VECTOR_BYTES)

    sums: Sums = {
        cell: cgutils.alloca_once_value(b, emit.load(b, FLOATS, place(given.start, given.start_stride, *cell)))
        for cell in itertools.product(rows, halves)
    }
    squares = Squares(b, form, given.panel, halves, second.panel if second else 0)
    prefetcher = _Prefetcher(b, form, given, is_pair_tile=bool(second))

    def steps(inputs: Value) -> Iterator[tuple[Value, dict[int, Value]]]:
        """Yields each step's activation address and weight vectors."""
        for step in squares.steps():
            if (0, 0) in sums:
                prefetcher.step(step.number)
            yield step.address(b, inputs, 4), step.columns

    with cgutils.for_range(b, given.num_groups) as group:
        inputs = emit.offset(b, given.inputs, group.index, form.tile_rows * form.group_bytes)
        if form.is_integer:
            _add_integer_square(b, form, inputs, partial(squares.scales, squares.address), steps(inputs), sums)
        else:
            _accumulate(b, form, steps(inputs), ISA.dot_bfloat16 if form is BF16_DOT else ISA.multiply_add, sums)
    for cell, variable in sums.items():
        emit.store(b, b.load(variable), place(given.out, given.out_stride, *cell))


class _Prefetcher:
    """Prefetches from one stream in each step, so that no burst of prefetches stalls the arithmetic."""

    def __init__(self, b: Builder, form: WeightFormat, given: Operands, is_pair_tile: bool) -> None:
        self._b = b
        self._streams = [emit.load(b, I64, given.streams, 8 * stream) for stream in range(NUM_STREAMS)]
        lines = form.square_bytes / LINE_BYTES / turns_in(form) / TURN_STEPS
        self._num_lines = 1 if is_pair_tile else round(lines + 0.35)
        self._stride = b.udiv(given.pace, I64(turns_in(form) * self._num_lines))
        self._ahead = cgutils.alloca_once_value(b, given.ahead)

    def step(self, number: int) -> None:
        b, ahead = self._b, self._b.load(self._ahead)
        if self._num_lines > 1:  # Without a fence LLVM would group the prefetches, and so many at once would stall.
            b.fence("seq_cst", "singlethread")
        for line in range(self._num_lines):
            emit.prefetch(b, emit.offset(b, b.add(self._streams[number], ahead), line, self._stride))
        if number == TURN_STEPS - 1:
            b.store(emit.offset(b, ahead, self._num_lines, self._stride), self._ahead)


def _accumulate(b: Builder, form: WeightFormat, steps: Any, combine: Any, sums: Sums) -> None:
    for inputs, columns in steps:
        for (row, half), variable in sums.items():
            x = emit.splat(b, emit.load(b, F32 if form.input_bytes == 4 else I32, inputs, row * form.group_bytes))
            b.store(combine(b, columns[half], x, b.load(variable)), variable)


def _add_integer_square(b: Builder, form: WeightFormat, inputs: Value, scales: Any, steps: Any, sums: Sums) -> None:
    def field(kind: Any, row: int, place: int) -> Value:
        return emit.splat(b, emit.load(b, kind, inputs, row * form.group_bytes + place))

    stays_in_pairs = form.has_nibbles and ISA.sums_in_pairs  # With int4 weights, a whole square's sums fit 16 bits.
    start = formats.INT4_START if form.has_nibbles else formats.INT8_START
    whole = {
        (row, half): cgutils.alloca_once_value(b, constant(INTS, 0) if stays_in_pairs else field(I32, row, start))
        for row, half in sums
    }
    _accumulate(b, form, steps, ISA.dot_pairs if stays_in_pairs else ISA.dot_int8, whole)
    by_half = {half: scales(half) for half in dict.fromkeys(half for _, half in sums)}
    for (row, half), variable in sums.items():
        shifted = b.load(whole[row, half])
        shifted = ISA.add_pairs(b, shifted, field(I32, row, start)) if stays_in_pairs else shifted
        scale = by_half[half]
        product = ISA.multiply_add(b, b.bitcast(shifted, FLOATS), scale, b.fmul(scale, constant(FLOATS, -SHIFTER)))
        b.store(ISA.multiply_add(b, product, field(F32, row, formats.INPUT_SCALE), b.load(variable)), variable)
