"""Batched LoRA, with an adapter for each row: shrink by A, then expand by B, as in Punica.

A site is a matmul that adapters may target. A segment is consecutive rows of one row tile that share an adapter.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.kernels.bfloat16 import to_bfloat16
from headrace.kernels.cpu.emit import LANES
from headrace.kernels.cpu.formats import BF16_DOT, GROUP, Inputs, WeightFormat, put_inputs
from headrace.kernels.cpu.jit import helper
from headrace.kernels.cpu.matrix import pack
from headrace.kernels.cpu.memory import as_longs
from headrace.kernels.cpu.program import Operation, Per, compile_task, record
from headrace.kernels.cpu.streams import TABLE_BYTES, fetch, split
from headrace.kernels.cpu.tile import multiply_tile, tile_arguments
from headrace.kernels.cpu.vectors import load, store

Site = Mapping[str, Any]
SITE_FIELDS = ("segments", "shrunk", "site", "factor_bytes", "factor_tile", "factor_rows", "factor_group_bytes")
NO_SITE: Site = {**dict.fromkeys(SITE_FIELDS, 0), "segments": np.zeros(1, np.int64)}
MAX_RANK = 512

_MAX_GROUPS = 3 * MAX_RANK // GROUP  # Queries, keys and values are one site.
_ZEROS = np.zeros(GROUP, np.float32)


class SiteFactors(NamedTuple):
    """Laid out as the site's inputs and outputs are."""

    a: NDArray[np.float32]
    b: NDArray[np.float32]
    affine: NDArray[np.float32] | None  # [2, outputs]: a scale and then a shift, applied after the update.


class PackedFactors:
    def __init__(self, form: WeightFormat, sites: Sequence[SiteFactors | None]) -> None:
        stored = to_bfloat16 if form == BF16_DOT else np.asarray
        self._kept: list[object] = []  # What the table points at.
        self.table = np.zeros((len(sites), 4), np.int64)
        for row, site in zip(self.table, sites, strict=True):
            if site:
                a, b = (pack(form.wide, stored(factor)) for factor in (site.a, site.b))
                row[:3] = a.squares.ctypes.data, b.squares.ctypes.data, a.num_panels
                self._kept += [a, b]
            if site and site.affine is not None:
                padded = np.pad(site.affine, ((0, 0), (0, -site.affine.shape[1] % GROUP)))
                self._kept.append(by_panel := padded.reshape(2, -1, GROUP).swapaxes(0, 1).copy())
                row[3] = by_panel.ctypes.data


class Segments:
    """A table at a fixed address, refilled each step: a count, then each segment's first row, length and adapter."""

    def __init__(self, form: WeightFormat, max_rows: int) -> None:
        self.count = 0
        self._form = form.wide
        self._table = np.zeros(1 + 3 * max_rows, np.int64)
        self._shrunk = Inputs(form, max_rows, _MAX_GROUPS)

    def fill(self, spans: Iterable[tuple[PackedFactors, slice]]) -> None:
        entries: list[int] = []
        tile_rows = self._form.tile_rows
        for packed, rows in spans:
            row = rows.start
            while row < rows.stop:
                length = min(rows.stop - row, tile_rows - row % tile_rows)
                entries += [row, length, packed.table.ctypes.data]
                row += length
        self.count = len(entries) // 3
        self._table[: 1 + len(entries)] = [self.count, *entries]

    def site(self, number: int) -> Site:
        form = self._form  # The site's own matmul may be in another format.
        of_factors = form.square_bytes, tile_arguments(form)["tile"], form.tile_rows, form.group_bytes
        return dict(zip(SITE_FIELDS, (self._table, self._shrunk.data, number, *of_factors), strict=True))

    def shrink(self, site: Site, inputs: Inputs) -> Operation:
        arguments = {
            **site,
            "inputs": inputs.data,
            "num_groups": inputs.num_groups,
            "zeros": _ZEROS,
        }
        return Operation(
            _shrink(self._form.name), arguments, 1, Per.SEGMENT, TABLE_BYTES + self._form.tile_rows * GROUP * 4
        )


@helper
def _segment(op: Any, number: int) -> Any:
    """A segment's first row and length; then its adapter's A, B, rank in groups and affine at this site."""
    entry = as_longs(op.segments + 8 + 24 * number)
    factors = as_longs(entry[2] + 32 * op.site)
    return entry[0], entry[1], factors[0], factors[1], factors[2], factors[3]


@helper
def _row_address(op: Any, inputs: int, num_groups: int, row: int) -> Any:
    within = row % op.factor_rows
    return inputs + ((row - within) * num_groups + within) * op.factor_group_bytes


@cache
def _shrink(name: str) -> Any:
    @compile_task(record(*SITE_FIELDS, "inputs", "num_groups", "zeros"))
    def shrink_task(op: Any, task: int, num_rows: int, scratch: int) -> None:
        first, length, a, _, rank_groups, _ = _segment(op, task)
        inputs, panel_bytes = _row_address(op, op.inputs, op.num_groups, first), op.num_groups * op.factor_bytes
        sums, half = scratch + TABLE_BYTES, panel_bytes // 2
        for group in range(rank_groups):
            panel = a + group * panel_bytes
            fetch(scratch, split(scratch, panel, panel + half, half))
            multiply_tile(
                op.factor_tile, length, inputs, panel, op.num_groups, op.zeros, 0, sums, GROUP * 4, scratch, 0, 0
            )
            for row in range(length):
                low, high = load(sums, row * GROUP), load(sums, row * GROUP + LANES)
                put_inputs(name, op.shrunk, _MAX_GROUPS, first + row, group, low, high)

    return shrink_task


@helper
def expand(op: Any, panel: int, out: int, stride: int, streams: int) -> None:
    """Adds the LoRA update to one panel of a matmul's outputs. `op` has the SITE_FIELDS."""
    for number in range(as_longs(op.segments)[0]):
        first, length, _, b, rank_groups, affine = _segment(op, number)
        if rank_groups:
            inputs, rows = _row_address(op, op.shrunk, _MAX_GROUPS, first), out + first * stride
            size = rank_groups * op.factor_bytes
            weights = b + panel * size
            pace = split(streams, weights + size, weights + size + size // 2, size // 2) // rank_groups
            multiply_tile(
                op.factor_tile, length, inputs, weights, rank_groups, rows, stride, rows, stride, streams, 0, pace
            )
        if affine:
            own = affine + panel * 2 * GROUP * 4
            for row in range(first, first + length):
                for lane in range(0, GROUP, LANES):
                    at = out + row * stride
                    store(at, lane, load(at, lane) * load(own, lane) + load(own, GROUP + lane))
