"""Generates the matmul microkernel, which serves the linear layers and attention's QK and PV matmuls.

It computes a tile: up to `tile_rows` rows by one panel, or by a pair of panels. Each output has its own accumulator,
summed in input order, so its bits do not depend on the other rows, on where a panel is cut, or on widening.
"""

import itertools
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from headrace.kernels.cpu import emit
from headrace.kernels.cpu.emit import FLOATS, I64, Builder, Value
from headrace.kernels.cpu.formats.base import FORMATS, SQUARE, TURN_STEPS, VECTOR_BYTES, Cursor, Sums, WeightFormat
from headrace.kernels.cpu.isa import ISA
from headrace.kernels.cpu.jit import callback
from headrace.kernels.cpu.streams import LINE_BYTES, NUM_STREAMS
from headrace.kernels.cpu.vectors import instruction

TILE_FIELDS = ("tile", "pair_tile", "widener", "many_rows", "in_order_rows", "tile_rows", "group_bytes")
_FEW_TILES = 6  # Up to this many row tiles a matmul is memory-bound, and widening the weights first would not pay.
_FEW_TILES_ON_AVX2 = 2  # For packed integers: its tiles are short, so each pays more for unpacking them.
_IN_ORDER_PACKED_ROWS = 3  # For weights of less than a byte.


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
    pace: Value  # Bytes of each stream to prefetch for each group of inputs. 0 leaves it to the hardware.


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
"""`widen(op.widener, panel, num_groups, out)`: unpacks squares into the widened format."""


def tile_arguments(form: WeightFormat) -> dict[str, int]:
    """The values of TILE_FIELDS."""
    unpacks_slowly = ISA.sums_in_pairs and form.is_integer and form is not form.widened
    many_rows = (_FEW_TILES_ON_AVX2 if unpacks_slowly else _FEW_TILES) * form.tile_rows + 1
    widener = 0 if form is form.widened else _widener(form.name).address
    values = _tile(form.name).address, _pair_tile(form.widened.name).address, widener, many_rows
    return dict(zip(TILE_FIELDS, (*values, _in_order_rows(form), form.tile_rows, form.group_bytes), strict=True))


def _in_order_rows(form: WeightFormat) -> int:
    """Up to this many rows the arithmetic keeps up with memory, so prefetching can be left to the hardware."""
    if not ISA.prefetches_in_order:
        return 0
    return form.tile_rows if form.square_bytes >= SQUARE else _IN_ORDER_PACKED_ROWS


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
    cursor = Cursor(b, panel, range(2))
    with cgutils.for_range(b, num_groups) as group:
        form.emit_widen(cursor, group.index, emit.offset(b, out, group.index, form.widened.square_bytes))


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
        if not more and num_rows <= _in_order_rows(form):
            with b.if_then(b.icmp_unsigned("==", given.pace, I64(0))):
                _multiply(b, form, given, None, range(num_rows), range(2), prefetches=False)
                b.branch(end)
        for rows, halves in _passes(form, num_rows, is_pair=bool(more)):
            is_first = rows[0] == halves[0] == 0
            _multiply(b, form, given, Second(*more) if more else None, rows, halves, prefetches=is_first)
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
    b: Builder, form: WeightFormat, given: Operands, second: Second | None, rows: range, halves: range, prefetches: bool
) -> None:
    def place(first: Value, stride: Value, row: int, half: int) -> Value:
        own = emit.offset(b, first, half // 2, second.out if second else 0)
        return emit.offset(b, emit.offset(b, own, row, stride), half % 2 * VECTOR_BYTES)

    sums: Sums = {
        cell: cgutils.alloca_once_value(b, emit.load(b, FLOATS, place(given.start, given.start_stride, *cell)))
        for cell in itertools.product(rows, halves)
    }
    cursor = Cursor(b, given.panel, halves, second.panel if second else 0)
    on_step = _Prefetcher(b, form, given, len(rows), bool(second)).step if prefetches else lambda _: None
    with cgutils.for_range(b, given.num_groups) as group:
        inputs = emit.offset(b, given.inputs, group.index, form.tile_rows * form.group_bytes)
        form.emit_multiply(cursor, group.index, inputs, sums, on_step)
    for cell, variable in sums.items():
        emit.store(b, b.load(variable), place(given.out, given.out_stride, *cell))


class _Prefetcher:
    """Prefetches from one stream in each step, so that no burst of prefetches stalls the arithmetic."""

    def __init__(self, b: Builder, form: WeightFormat, given: Operands, num_rows: int, is_pair_tile: bool) -> None:
        self._b = b
        # On Zen 4 a batch's weights come a tenth faster by way of L2. One stream's keys and values do not.
        self._cache_level = 2 if ISA.prefetches_in_order and num_rows == form.tile_rows else 1
        self._streams = [emit.load(b, I64, given.streams, 8 * stream) for stream in range(NUM_STREAMS)]
        lines = form.square_bytes / LINE_BYTES / form.num_turns / TURN_STEPS
        self._num_lines = 1 if is_pair_tile else round(lines + 0.35)
        self._stride = b.udiv(given.pace, I64(form.num_turns * self._num_lines))
        self._ahead = cgutils.alloca_once_value(b, given.ahead)

    def step(self, number: int) -> None:
        b, ahead = self._b, self._b.load(self._ahead)
        if self._num_lines > 1:  # Without a fence LLVM would group the prefetches, and so many at once would stall.
            b.fence("seq_cst", "singlethread")
        for line in range(self._num_lines):
            emit.prefetch(b, emit.offset(b, b.add(self._streams[number], ahead), line, self._stride), self._cache_level)
        if number == TURN_STEPS - 1:
            b.store(emit.offset(b, ahead, self._num_lines, self._stride), self._ahead)
