"""Linear layers."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.kernels.cpu.emit import LANES
from headrace.kernels.cpu.formats import GROUP, Format, put_inputs, sizes
from headrace.kernels.cpu.jit import helper
from headrace.kernels.cpu.lora import NO_SITE, SITE_FIELDS, Site, expand, factor_format
from headrace.kernels.cpu.matrix import Matrix
from headrace.kernels.cpu.memory import allocate, as_longs, round_up
from headrace.kernels.cpu.program import Operation, Per, compile_task, record
from headrace.kernels.cpu.tile import multiply_tile
from headrace.kernels.cpu.vectors import exp, load

_ARGUMENTS = record("inputs", "squares", "bias", "num_groups", "num_panels", "bounds", "out", *SITE_FIELDS)
_PREFETCH_BYTES = 4096


def input_buffer(form: Format, max_rows: int, width: int) -> NDArray[np.uint8]:
    """Room for the inputs of a product, which `put_inputs` writes."""
    return allocate((round_up(max_rows, form.tile_rows), round_up(width, GROUP) // GROUP, form.group_bytes), np.uint8)


def linear(
    matrix: Matrix, inputs: NDArray[np.uint8], out: NDArray[np.float32], num_threads: int, site: Site = NO_SITE
) -> Operation:
    """out = inputs @ matrix.T + bias. The rows of `out` are as long as the padded matrix's outputs."""
    return _operation(_linear, matrix, inputs, out, site, _share(matrix.num_panels, num_threads))


def gated_linear(
    matrix: Matrix, inputs: NDArray[np.uint8], out: NDArray[np.uint8], num_threads: int, site: Site = NO_SITE
) -> Operation:
    """silu(gate) * up, as the next product's inputs. The matrix's panels take turns, as `interleave` leaves them."""
    bounds = _share(matrix.num_panels // 2, num_threads)
    return _operation(_gated_linear, matrix, inputs, out, site, bounds, len(out) * 2 * GROUP * 4)


def interleave(gate: NDArray[Any], up: NDArray[Any]) -> NDArray[Any]:
    """Joins two layers' weights, or their biases, for `gated_linear`."""
    joined = np.zeros((2 * round_up(len(gate), GROUP), *gate.shape[1:]), gate.dtype)
    for first in range(0, len(gate), GROUP):
        for side, rows in enumerate((gate[first : first + GROUP], up[first : first + GROUP])):
            joined[2 * first + side * GROUP :][: len(rows)] = rows
    return joined


def _operation(
    compiled: Any, matrix: Matrix, inputs: Any, out: Any, site: Site, bounds: Any, scratch_bytes: int = 0
) -> Operation:
    task = compiled(matrix.form.name, factor_format(matrix.form).name)
    arguments = {**vars(matrix), **site, "inputs": inputs, "out": out, "bounds": bounds}
    return Operation(task, arguments, len(bounds) - 1, Per.STEP, scratch_bytes)


def _share(count: int, num_threads: int) -> NDArray[np.int64]:
    """Cuts panels into tasks. Long ones come first and stream well; short ones let the threads end together."""
    bounds = [0]
    while (left := count - bounds[-1]) > 0:
        length = max(1, left * 3 // (4 * num_threads))
        for _ in range(min(num_threads, left)):
            bounds.append(bounds[-1] + length)
    return np.array(bounds, np.int64)


@helper
def _multiply_panel(name: str, factor_name: str, op: Any, panel: int, num_rows: int, out: int, out_stride: int) -> None:
    tile_rows, group_bytes, square_bytes = sizes(name)
    panel_bytes = op.num_groups * square_bytes
    weights, bias = op.squares + panel * panel_bytes, op.bias + panel * GROUP * 4
    # Each row tile prefetches its share of the next panel, so that memory stays busy while the tiles compute.
    num_tiles = (num_rows + tile_rows - 1) // tile_rows
    share, ahead_stride = panel_bytes // num_tiles, (64 + num_tiles - 1) // num_tiles
    ahead = weights + panel_bytes - share + _PREFETCH_BYTES
    for row in range(0, num_rows, tile_rows):
        inputs = op.inputs + row * op.num_groups * group_bytes
        operands = (inputs, weights, op.num_groups, bias, 0, out + row * out_stride, out_stride, ahead, ahead_stride)
        multiply_tile(name, min(tile_rows, num_rows - row), operands)
        ahead += share
    expand(factor_name, op, panel, out, out_stride)


@cache
def _linear(name: str, factor_name: str) -> Any:
    @compile_task(_ARGUMENTS)
    def linear_task(op: Any, task: int, num_rows: int, scratch: int) -> None:
        bounds = as_longs(op.bounds)
        for panel in range(bounds[task], bounds[task + 1]):
            _multiply_panel(
                name, factor_name, op, panel, num_rows, op.out + panel * GROUP * 4, op.num_panels * GROUP * 4
            )

    return linear_task


@helper
def _gate(pair: int, index: int) -> Any:
    gate = load(pair, index)
    return gate / (1.0 + exp(0.0 - gate)) * load(pair, index + GROUP)


@cache
def _gated_linear(name: str, factor_name: str) -> Any:
    @compile_task(_ARGUMENTS)
    def gated_linear_task(op: Any, task: int, num_rows: int, scratch: int) -> None:
        bounds = as_longs(op.bounds)
        for group in range(bounds[task], bounds[task + 1]):
            for side in range(2):
                _multiply_panel(
                    name, factor_name, op, 2 * group + side, num_rows, scratch + side * GROUP * 4, 2 * GROUP * 4
                )
            for row in range(num_rows):
                pair = scratch + row * 2 * GROUP * 4
                put_inputs(name, op.out, op.num_panels // 2, row, group, _gate(pair, 0), _gate(pair, LANES))

    return gated_linear_task
