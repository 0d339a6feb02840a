"""Linear layers."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.kernels.cpu.emit import LANES
from headrace.kernels.cpu.formats import GROUP, Inputs, put_inputs
from headrace.kernels.cpu.jit import helper
from headrace.kernels.cpu.lora import NO_SITE, SITE_FIELDS, expand
from headrace.kernels.cpu.matrix import SLAB_BYTES, Matrix
from headrace.kernels.cpu.memory import as_longs, round_up
from headrace.kernels.cpu.program import Operation, Per, compile_task, record
from headrace.kernels.cpu.streams import TABLE_BYTES, fetch, split
from headrace.kernels.cpu.tile import MAX_NARROW_TILES, TILE_FIELDS, multiply_tile, tile_arguments, widen
from headrace.kernels.cpu.vectors import exp, load

_MATRIX_FIELDS = ("squares", "starts", "bias", "num_groups", "num_panels", "slab_groups")
_FIELDS = (*_MATRIX_FIELDS, *TILE_FIELDS, *SITE_FIELDS, "inputs", "out", "bounds", "num_parts", "spans")
_ARGUMENTS = record(*_FIELDS, floats=["slope", "cube"])
_OWN_BYTES = TABLE_BYTES + SLAB_BYTES  # Scratch memory begins with the streams, and a widened slab.
_MAX_INPUT_BYTES = 384 << 10  # More would not stay in the second cache from one panel to the next.
_BUNCH = 8  # Then so many panels share each slab's inputs.
_PANEL_BYTES = GROUP * 4  # Of one row's outputs.


def linear(
    matrix: Matrix,
    inputs: Inputs,
    out: NDArray[np.float32],
    num_threads: int,
    extras: Mapping[str, Any] = NO_SITE,
    first_panel: int = 0,
) -> Operation:
    """out = inputs @ matrix.T + bias. The rows of `out` are as long as the padded matrix's outputs.

    `extras` are an adapter's site, or the `spans` of rows that a stack of experts takes.
    """
    bounds = first_panel + _share(matrix.num_panels - first_panel, num_threads)
    return _operation(_linear(), matrix, inputs, bounds, {**extras, "out": out, "slope": 0, "cube": 0}, 0)


def gated_linear(
    matrix: Matrix,
    inputs: Inputs,
    out: Inputs,
    num_threads: int,
    extras: Mapping[str, Any],
    activation: tuple[float, float],
) -> Operation:
    """activation(gate) * up, as the next product's inputs. The matrix's panels take turns, as in `interleave`."""
    arguments = {**extras, "out": out.data, "slope": activation[0], "cube": activation[1]}
    bounds, scratch_bytes = 2 * _share(matrix.num_panels // 2, num_threads), out.max_rows * _BUNCH * _PANEL_BYTES
    return _operation(_gated_linear(out.form.name), matrix, inputs, bounds, arguments, scratch_bytes)


def interleave(gate: NDArray[Any], up: NDArray[Any]) -> NDArray[Any]:
    """Joins two layers' weights, or their biases, for `gated_linear`."""
    joined = np.zeros((2 * round_up(len(gate), GROUP), *gate.shape[1:]), gate.dtype)
    for first in range(0, len(gate), GROUP):
        for side, rows in enumerate((gate[first : first + GROUP], up[first : first + GROUP])):
            joined[2 * first + side * GROUP :][: len(rows)] = rows
    return joined


def _operation(task: Any, matrix: Matrix, inputs: Inputs, bounds: Any, given: Any, scratch_bytes: int) -> Operation:
    arguments = {name: getattr(matrix, name) for name in _MATRIX_FIELDS} | tile_arguments(matrix.form)
    arguments |= {**NO_SITE, "spans": 0, "inputs": inputs.data, "bounds": bounds, "num_parts": len(bounds) - 1, **given}
    per = Per.EXPERT if "spans" in given else Per.STEP
    return Operation(task, arguments, len(bounds) - 1, per, _OWN_BYTES + scratch_bytes)


def _share(count: int, num_threads: int) -> NDArray[np.int64]:
    """Cuts panels into tasks. Long ones come first and stream well; short ones let the threads end together."""
    bounds = [0]
    while (left := count - bounds[-1]) > 0:
        length = max(1, left * 3 // (4 * num_threads))
        for _ in range(min(num_threads, left)):
            bounds.append(bounds[-1] + length)
    return np.array(bounds, np.int64)


@helper
def _begin(op: Any, task: int, num_rows: int, scratch: int) -> Any:
    """A task's first and end panel; then its matrix's first panel in the stack, its first row and its rows."""
    number, part = divmod(task, op.num_parts)
    first, end, base, row = as_longs(op.bounds)[part], as_longs(op.bounds)[part + 1], 0, 0
    if op.spans:
        span = as_longs(op.spans + 24 * number)
        base, row, num_rows = span[0] * op.num_panels, span[1], span[2]
    if not num_rows:
        return first, first, base, row, num_rows
    start = as_longs(op.starts + 8 * (base + first) * -(-op.num_groups // op.slab_groups))
    fetch(scratch, split(scratch, op.squares + start[0], start[1] - start[0]))
    return first, end, base, row, num_rows


@helper
def _multiply(
    op: Any, first: int, end: int, last: int, row: int, num_rows: int, out: int, out_stride: int, scratch: int
) -> None:
    """Some panels of the stack, for the rows from `row` on. `out` is where the first panel's first row goes.

    Nothing from panel `last` on is prefetched: another thread may take it.
    """
    bunch = _BUNCH if num_rows * op.num_groups * op.group_bytes > _MAX_INPUT_BYTES else 1
    num_slabs, starts = -(-op.num_groups // op.slab_groups), as_longs(op.starts)
    for low in range(first, end, bunch):
        high = min(end, low + bunch)
        for slab in range(num_slabs):
            for panel in range(low, high):
                after = (panel + 1) * num_slabs + slab
                if panel + 1 == high:
                    after = low * num_slabs + slab + 1 if slab + 1 < num_slabs else high * num_slabs
                length = 0
                if after < last * num_slabs:
                    length = split(scratch, op.squares + starts[after], starts[after + 1] - starts[after])
                weights, sums = op.squares + starts[panel * num_slabs + slab], out + (panel - first) * _PANEL_BYTES
                _multiply_slab(
                    op, panel, slab * op.slab_groups, weights, row, num_rows, sums, out_stride, length, scratch
                )
        for panel in range(low, high):
            expand(op, panel, out + (panel - first) * _PANEL_BYTES, out_stride, scratch)


@helper
def _multiply_slab(
    op: Any,
    panel: int,
    group: int,
    weights: int,
    row: int,
    num_rows: int,
    out: int,
    stride: int,
    length: int,
    streams: int,
) -> None:
    """Each row tile prefetches its share of the next slab, so that memory stays busy while they compute."""
    num_groups, num_tiles = min(op.slab_groups, op.num_groups - group), -(-num_rows // op.tile_rows)
    tile, share, row_bytes = op.tile, length // num_tiles, op.num_groups * op.group_bytes
    if num_tiles > MAX_NARROW_TILES and op.wide_tile:
        tile = op.wide_tile
        if op.widener:
            widen(op.widener, weights, num_groups, streams + TABLE_BYTES)
            weights = streams + TABLE_BYTES
    inputs, pace = op.inputs + row * row_bytes + group * op.tile_rows * op.group_bytes, -(-share // num_groups)
    for number in range(num_tiles):
        done = number * op.tile_rows
        rows, own, sums = min(op.tile_rows, num_rows - done), inputs + done * row_bytes, out + done * stride
        start, step = (sums, stride) if group else (op.bias + panel * _PANEL_BYTES, 0)
        multiply_tile(tile, rows, own, weights, num_groups, start, step, sums, stride, streams, number * share, pace)


@cache
def _linear() -> Any:
    @compile_task(_ARGUMENTS)
    def linear_task(op: Any, task: int, num_rows: int, scratch: int) -> None:
        first, end, base, row, num_rows = _begin(op, task, num_rows, scratch)
        stride = op.num_panels * _PANEL_BYTES
        _multiply(
            op,
            base + first,
            base + end,
            base + end,
            row,
            num_rows,
            op.out + row * stride + first * _PANEL_BYTES,
            stride,
            scratch,
        )

    return linear_task


@helper
def _gate(op: Any, pair: int, index: int) -> Any:
    gate = load(pair, index)
    return gate / (1.0 + exp(gate * (gate * gate * -op.cube - op.slope))) * load(pair, index + GROUP)


@cache
def _gated_linear(out_format: str) -> Any:
    @compile_task(_ARGUMENTS)
    def gated_linear_task(op: Any, task: int, num_rows: int, scratch: int) -> None:
        first, end, base, first_row, num_rows = _begin(op, task, num_rows, scratch)
        sums, stride = scratch + _OWN_BYTES, _BUNCH * _PANEL_BYTES
        for low in range(first, end, _BUNCH):
            high = min(end, low + _BUNCH)
            _multiply(op, base + low, base + high, base + end, first_row, num_rows, sums, stride, scratch)
            for row in range(num_rows):
                for panel in range(low, high, 2):
                    pair = sums + row * stride + (panel - low) * _PANEL_BYTES
                    halves = _gate(op, pair, 0), _gate(op, pair, LANES)
                    put_inputs(
                        out_format, op.out, op.num_panels // 2, first_row + row, panel // 2, halves[0], halves[1]
                    )

    return gated_linear_task
