"""Linear layers: the loops around the matmul microkernel, which split it over threads and block it for L1 and L2.

A task takes a range of panels, two at a time. It multiplies them slab by slab (see `matrix.SLAB_BYTES`), and prefetches
the next slabs meanwhile. For a few rows, on a CPU whose own prefetcher does better, it reads whole panels in order.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.kernels.cpu.activation import ACTIVATION_FIELDS, activated, activation_arguments
from headrace.kernels.cpu.emit import LANES
from headrace.kernels.cpu.formats import GROUP, Inputs, put_inputs
from headrace.kernels.cpu.jit import helper
from headrace.kernels.cpu.lora import NO_SITE, SITE_FIELDS, Site, expand
from headrace.kernels.cpu.matrix import SLAB_BYTES, Matrix
from headrace.kernels.cpu.memory import as_longs, round_up
from headrace.kernels.cpu.program import Operation, Per, compile_task, record
from headrace.kernels.cpu.streams import TABLE_BYTES, fetch, split
from headrace.kernels.cpu.tile import TILE_FIELDS, multiply_pair, multiply_tile, tile_arguments, widen
from headrace.kernels.cpu.vectors import filled, load

_MATRIX_FIELDS = ("squares", "starts", "bias", "num_groups", "num_panels", "num_slabs", "slab_groups")
_INPUT_FIELDS = ("inputs", "input_groups", "head_groups", "head_panels")
_FIELDS = (
    *_MATRIX_FIELDS,
    *TILE_FIELDS,
    *SITE_FIELDS,
    *_INPUT_FIELDS,
    "out",
    "out_panels",
    "first_panel",
    "bounds",
    "num_parts",
    "num_row_parts",
    "spans",
    "next_slabs",
    "is_gated",
)
_ARGUMENTS = record(*_FIELDS, floats=ACTIVATION_FIELDS)
_OWN_BYTES = TABLE_BYTES + 2 * SLAB_BYTES  # Scratch memory begins with the streams, and two widened slabs.
_MAX_INPUT_BYTES = 384 << 10  # Larger activations would not stay in L2 from one panel to the next.
_L2_PANELS = 8  # With larger activations, this many panels reuse each slab's activations.
_MAX_ROW_PARTS, _LEAST_ROWS = 8, 48  # The second is a multiple of every tile's rows.
_PANEL_BYTES = GROUP * 4  # One row's float32 outputs from one panel.


def linear(
    matrix: Matrix,
    inputs: Inputs,
    out: NDArray[np.float32],
    num_threads: int,
    site: Site = NO_SITE,
    spans: NDArray[np.int64] | None = None,
    first_panel: int = 0,
) -> Operation:
    """out = inputs @ matrix.T + bias. The padded matrix's outputs go into `out` from `first_panel` on.

    With `spans` the matrix is a stack of experts, and `spans` gives each expert's rows.
    """
    arguments = {**site, "out": out, "out_panels": out.shape[1] // GROUP, "first_panel": first_panel, "is_gated": False}
    return _operation(_linear(), matrix, inputs, num_threads, spans, arguments | activation_arguments(None), 0)


def gated_linear(
    matrix: Matrix,
    inputs: Inputs,
    out: Inputs,
    num_threads: int,
    site: Site = NO_SITE,
    spans: NDArray[np.int64] | None = None,
    *,
    activation: tuple[float, ...],
    is_gated: bool = True,
) -> Operation:
    """activation(gate) * up, packed for the next matmul. Gate and up panels alternate, as `interleave` lays them.

    Without `is_gated`, every panel is a gate, and the up is 1.
    """
    arguments = {**site, "out": out.data, "out_panels": 0, "first_panel": 0, **activation_arguments(activation)}
    arguments["is_gated"] = is_gated
    scratch_bytes = out.max_rows * _L2_PANELS * _PANEL_BYTES
    return _operation(_gated_linear(out.form.name), matrix, inputs, num_threads, spans, arguments, scratch_bytes)


def interleave(gate: NDArray[Any], up: NDArray[Any]) -> NDArray[Any]:
    """Joins two layers' weights, or their biases, for `gated_linear`."""
    joined = np.zeros((2 * round_up(len(gate), GROUP), *gate.shape[1:]), gate.dtype)
    for first in range(0, len(gate), GROUP):
        for side, rows in enumerate((gate[first : first + GROUP], up[first : first + GROUP])):
            joined[2 * first + side * GROUP :][: len(rows)] = rows
    return joined


def _operation(
    task: Any, matrix: Matrix, inputs: Inputs, num_threads: int, spans: Any, given: Any, scratch_bytes: int
) -> Operation:
    bounds = _task_bounds(matrix.num_panels, num_threads)
    # A narrow matrix has too few panels for many threads, so a prefill's rows are divided too.
    num_row_parts = 1 if spans is not None else max(1, min(_MAX_ROW_PARTS, 2 * num_threads // (len(bounds) - 1)))
    arguments = {name: getattr(matrix, name) for name in _MATRIX_FIELDS} | tile_arguments(matrix.form)
    arguments |= {"spans": spans, "inputs": inputs.data, "bounds": bounds, "num_parts": len(bounds) - 1, **given}
    arguments["next_slabs"] = np.zeros((len(bounds) - 1, 3), np.int64)
    arguments |= {"input_groups": inputs.num_groups, "head_panels": matrix.num_panels // matrix.num_heads}
    arguments["head_groups"] = inputs.num_groups // matrix.num_heads if matrix.num_heads > 1 else 0
    per, arguments["num_row_parts"] = Per.STEP if spans is None else Per.EXPERT, num_row_parts
    return Operation(task, arguments, (len(bounds) - 1) * num_row_parts, per, _OWN_BYTES + scratch_bytes)


def chain(operations: Sequence[Operation], num_threads: int) -> None:
    """Has each task end by prefetching for the one that its thread will probably take next, even in the next matmul.

    Otherwise memory would stand idle between tasks. An expert's tasks stay out, since the routing decides them.
    """
    firsts, tables = [], []
    for own in (operation.arguments for operation in operations if "next_slabs" in operation.arguments):
        if own["spans"] is None:
            starts, reach = own["starts"].ravel(), min(2 if own["widener"] else 1, own["num_slabs"])
            for panel, table in zip(own["bounds"], own["next_slabs"], strict=False):
                first, second = (min(panel + side, own["num_panels"] - 1) * own["num_slabs"] for side in (0, 1))
                base = own["squares"].ctypes.data
                firsts.append((base + starts[first], base + starts[second], starts[first + reach] - starts[first]))
                tables.append(table)
    for table, first in zip(tables, firsts[num_threads:], strict=False):
        table[:] = first


def _task_bounds(count: int, num_threads: int) -> NDArray[np.int64]:
    """Splits the panels into tasks, in pairs. Long tasks come first and prefetch well; short ones balance the load."""
    bounds = [0]
    while (left := -(-count // 2) - bounds[-1]) > 0:
        length = max(1, left * 3 // (4 * num_threads))
        for _ in range(min(num_threads, left)):
            bounds.append(bounds[-1] + length)
    return np.minimum(count, 2 * np.array(bounds, np.int64))


class _Work(NamedTuple):
    """The panels and rows of one task."""

    first: int  # `first`, `end` and `base` count panels across all stacked experts.
    end: int
    base: int  # The first panel of this task's expert.
    row: int
    num_rows: int
    reach: int  # Slabs for each microkernel call.
    scratch: int
    next_slabs: int  # See `chain`: two addresses and a size.


@helper
def _begin_task(op: Any, task: int, num_rows: int, scratch: int) -> _Work:
    number, part = divmod(task, op.num_parts)
    base, row = 0, 0
    if op.spans:
        span = as_longs(op.spans + 24 * number)
        base, row, num_rows = span[0] * op.num_panels, span[1], span[2]
    elif op.num_row_parts > 1 and not as_longs(op.segments)[0]:  # LoRA's update is added to all rows at once.
        share = -(-num_rows // (op.num_row_parts * _LEAST_ROWS)) * _LEAST_ROWS
        row, num_rows = number * share, max(0, min(share, num_rows - number * share))
    elif number:
        num_rows = 0
    first, end = base + as_longs(op.bounds)[part], base + as_longs(op.bounds)[part + (num_rows > 0)]
    reach = op.num_slabs if num_rows <= op.in_order_rows else 2 if op.widener and num_rows < op.many_rows else 1
    work = _Work(first, end, base, row, num_rows, reach, scratch, op.next_slabs + 24 * part)
    fetch(scratch, _aim_streams(op, work, first, 0))
    return work


@helper
def _aim_streams(op: Any, work: _Work, panel: int, slab: int) -> int:
    """Points the prefetch streams at a pair of panels, or past the last at the next task. Returns their length."""
    if work.num_rows <= op.in_order_rows:
        return 0
    if panel >= work.end:
        following = as_longs(work.next_slabs)
        return split(work.scratch, following[0], following[1], following[2])
    own, other = (
        as_longs(op.starts + 8 * op.num_slabs * panel),
        as_longs(op.starts + 8 * op.num_slabs * min(panel + 1, work.end - 1)),
    )
    size = own[min(slab + work.reach, op.num_slabs)] - own[slab]
    return split(work.scratch, op.squares + own[slab], op.squares + other[slab], size)


@helper
def _multiply(op: Any, work: _Work, first: int, end: int, out: int, stride: int) -> None:
    """Multiplies panels `first` to `end`, and adds LoRA. `out` is the address of the first panel's first row."""
    block_panels = _L2_PANELS if work.num_rows * op.num_groups * op.group_bytes > _MAX_INPUT_BYTES else 2
    for low in range(first, end, block_panels):
        high = min(end, low + block_panels)
        for slab in range(0, op.num_slabs, work.reach):
            for panel in range(low, high, 2):
                if panel + 2 < high:
                    length = _aim_streams(op, work, panel + 2, slab)
                elif slab + work.reach < op.num_slabs:
                    length = _aim_streams(op, work, low, slab + work.reach)
                else:
                    length = _aim_streams(op, work, high, 0)
                _multiply_slabs(op, work, panel, slab, out + (panel - first) * _PANEL_BYTES, stride, length)
        for panel in range(low, high):
            expand(op, op.first_panel + panel, out + (panel - first) * _PANEL_BYTES, stride, work.scratch)


@helper
def _multiply_slabs(op: Any, work: _Work, panel: int, slab: int, out: int, stride: int, length: int) -> None:
    """Multiplies `reach` slabs of a pair of panels. Each tile does a share of the prefetching, to keep memory busy."""
    group, streams, width = slab * op.slab_groups, work.scratch, min(2, work.end - panel)
    num_groups, row_bytes = min(work.reach * op.slab_groups, op.num_groups - group), op.input_groups * op.group_bytes
    if op.head_groups:
        group += panel // op.head_panels * op.head_groups
    starts, is_pair = (
        as_longs(op.starts + 8 * (panel * op.num_slabs + slab)),
        width == 2 and work.num_rows >= op.many_rows,
    )
    weights, second = op.squares + starts[0], starts[(width - 1) * op.num_slabs] - starts[0]
    if is_pair and op.widener:
        widen(op.widener, weights, num_groups, streams + TABLE_BYTES)
        widen(op.widener, weights + second, num_groups, streams + TABLE_BYTES + SLAB_BYTES)
        weights, second = streams + TABLE_BYTES, SLAB_BYTES
    num_sides, ahead = 1 if is_pair else width, 0
    pace = -(-length // (num_groups * num_sides * -(-work.num_rows // op.tile_rows)))
    for side in range(num_sides):
        for row in range(0, work.num_rows, op.tile_rows):
            rows, sums = min(op.tile_rows, work.num_rows - row), out + row * stride + side * _PANEL_BYTES
            inputs = op.inputs + (work.row + row) * row_bytes + group * op.tile_rows * op.group_bytes
            start, step = (sums, stride) if slab else (op.bias + (panel + side) * _PANEL_BYTES, 0)
            operands = (
                rows,
                inputs,
                weights + side * second,
                num_groups,
                start,
                step,
                sums,
                stride,
                streams,
                ahead,
                pace,
            )
            if is_pair:
                multiply_pair(op.pair_tile, *operands + (second, _PANEL_BYTES))  # noqa: RUF005  Numba spreads one tuple.
            else:
                multiply_tile(op.tile, *operands)
            ahead += pace * num_groups


@cache
def _linear() -> Any:
    @compile_task(_ARGUMENTS)
    def linear_task(op: Any, task: int, num_rows: int, scratch: int) -> None:
        work, stride = _begin_task(op, task, num_rows, scratch), op.out_panels * _PANEL_BYTES
        out = op.out + work.row * stride + (op.first_panel + work.first - work.base) * _PANEL_BYTES
        _multiply(op, work, work.first, work.end, out, stride)

    return linear_task


@helper
def _gate(op: Any, pair: int, index: int) -> Any:
    return activated(op, load(pair, index), load(pair, index + GROUP) if op.is_gated else filled(1.0))


@cache
def _gated_linear(out_format: str) -> Any:
    @compile_task(_ARGUMENTS)
    def gated_linear_task(op: Any, task: int, num_rows: int, scratch: int) -> None:
        work, sums, stride = _begin_task(op, task, num_rows, scratch), scratch + _OWN_BYTES, _L2_PANELS * _PANEL_BYTES
        for first in range(work.first, work.end, _L2_PANELS):
            end = min(work.end, first + _L2_PANELS)
            _multiply(op, work, first, end, sums, stride)
            for row in range(work.num_rows):
                for panel in range(first, end, 1 + op.is_gated):
                    pair, group = sums + row * stride + (panel - first) * _PANEL_BYTES, panel - work.base >> op.is_gated
                    low, high = _gate(op, pair, 0), _gate(op, pair, LANES)
                    put_inputs(out_format, op.out, op.num_panels >> op.is_gated, work.row + row, group, low, high)

    return gated_linear_task
