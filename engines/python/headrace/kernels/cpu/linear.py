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
from headrace.kernels.cpu.tile import LINE_BYTES, MAX_NARROW_TILES, TILE_FIELDS, multiply_tile, tile_arguments, widen
from headrace.kernels.cpu.vectors import exp, load

_MATRIX_FIELDS = ("squares", "starts", "bias", "num_groups", "num_panels", "slab_groups")
_FIELDS = (*_MATRIX_FIELDS, *TILE_FIELDS, *SITE_FIELDS, "inputs", "out", "bounds", "num_parts", "spans")
_ARGUMENTS = record(*_FIELDS, floats=["slope", "cube"])
_PREFETCH_BYTES = 4096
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
    return Operation(task, arguments, len(bounds) - 1, per, SLAB_BYTES + scratch_bytes)


def _share(count: int, num_threads: int) -> NDArray[np.int64]:
    """Cuts panels into tasks. Long ones come first and stream well; short ones let the threads end together."""
    bounds = [0]
    while (left := count - bounds[-1]) > 0:
        length = max(1, left * 3 // (4 * num_threads))
        for _ in range(min(num_threads, left)):
            bounds.append(bounds[-1] + length)
    return np.array(bounds, np.int64)


@helper
def _portion(op: Any, task: int, num_rows: int) -> Any:
    """A task's first and last panel; then its matrix's first panel in the stack, its first row and its rows."""
    number, part = divmod(task, op.num_parts)
    first, end = as_longs(op.bounds)[part], as_longs(op.bounds)[part + 1]
    if not op.spans:
        return first, end, 0, 0, num_rows
    span = as_longs(op.spans + 24 * number)
    return first, end if span[2] else first, span[0] * op.num_panels, span[1], span[2]


@helper
def _multiply(op: Any, first: int, end: int, row: int, num_rows: int, out: int, out_stride: int, scratch: int) -> None:
    """Some panels of the stack, for the rows from `row` on. `out` is where the first panel's first row goes."""
    row_bytes, starts = op.num_groups * op.group_bytes, as_longs(op.starts)
    num_slabs, num_tiles = -(-op.num_groups // op.slab_groups), -(-num_rows // op.tile_rows)
    bunch = _BUNCH if num_rows * row_bytes > _MAX_INPUT_BYTES else 1
    widens = op.widener and num_tiles > MAX_NARROW_TILES
    for low in range(first, end, bunch):
        high = min(end, low + bunch)
        for slab in range(num_slabs):
            group = slab * op.slab_groups
            num_groups = min(op.slab_groups, op.num_groups - group)
            for panel in range(low, high):
                here = panel * num_slabs + slab
                after = here + num_slabs
                if panel + 1 == high:
                    after = low * num_slabs + slab + 1 if slab + 1 < num_slabs else here + 1
                tile, weights = op.tile, op.squares + starts[here]
                if widens:
                    widen(op.widener, weights, num_groups, scratch)
                    tile, weights = op.wide_tile, scratch
                # Each row tile prefetches its share of the next slab, so that memory stays busy while they compute.
                share, stride = (starts[here + 1] - starts[here]) // num_tiles, -(-LINE_BYTES // num_tiles)
                ahead = op.squares + starts[after] + (0 if num_tiles > MAX_NARROW_TILES else _PREFETCH_BYTES - share)
                inputs = op.inputs + row * row_bytes + group * op.tile_rows * op.group_bytes
                for done in range(0, num_rows, op.tile_rows):
                    sums = out + done * out_stride + (panel - first) * _PANEL_BYTES
                    start, start_stride = (sums, out_stride) if slab else (op.bias + panel * _PANEL_BYTES, 0)
                    rows, own = min(op.tile_rows, num_rows - done), inputs + done * row_bytes
                    multiply_tile(
                        tile, rows, own, weights, num_groups, start, start_stride, sums, out_stride, ahead, stride
                    )
                    ahead += share
        for panel in range(low, high):
            expand(op, panel, out + (panel - first) * _PANEL_BYTES, out_stride)


@cache
def _linear() -> Any:
    @compile_task(_ARGUMENTS)
    def linear_task(op: Any, task: int, num_rows: int, scratch: int) -> None:
        first, end, base, row, num_rows = _portion(op, task, num_rows)
        stride = op.num_panels * _PANEL_BYTES
        _multiply(
            op, base + first, base + end, row, num_rows, op.out + row * stride + first * _PANEL_BYTES, stride, scratch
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
        first, end, base, first_row, num_rows = _portion(op, task, num_rows)
        sums, stride = scratch + SLAB_BYTES, _BUNCH * _PANEL_BYTES
        for low in range(first, end, _BUNCH):
            high = min(end, low + _BUNCH)
            _multiply(op, base + low, base + high, first_row, num_rows, sums, stride, scratch)
            for row in range(num_rows):
                for panel in range(low, high, 2):
                    pair = sums + row * stride + (panel - low) * _PANEL_BYTES
                    halves = _gate(op, pair, 0), _gate(op, pair, LANES)
                    put_inputs(
                        out_format, op.out, op.num_panels // 2, first_row + row, panel // 2, halves[0], halves[1]
                    )

    return gated_linear_task
