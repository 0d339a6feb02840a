"""Repacks float32 activations for a matmul, with the rows or the columns permuted."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.kernels.cpu.emit import LANES
from headrace.kernels.cpu.experts import rows_of_task
from headrace.kernels.cpu.formats import FP32, GROUP, Inputs, put_inputs
from headrace.kernels.cpu.memory import as_floats, as_ints
from headrace.kernels.cpu.program import Operation, Per, compile_task, record
from headrace.kernels.cpu.vectors import load

_ARGUMENTS = record("given", "given_groups", "out", "num_groups", "order", "spans", "sources")
_ROWS = FP32.tile_rows


def gather(
    given: Inputs,
    out: Inputs,
    order: NDArray[np.int32] | None = None,
    spans: NDArray[np.int64] | None = None,
    sources: NDArray[np.int32] | None = None,
) -> Operation:
    """`order` permutes the columns, with zeros where it is negative.

    With `spans`, the rows of `out` are expert slots, and `sources` has their rows.
    """
    arguments = {"given": given.data, "given_groups": given.num_groups, "out": out.data, "num_groups": out.num_groups}
    arguments |= {"order": order, "spans": spans, "sources": sources}
    return Operation(_gather(out.form.name), arguments, 1, Per.BAND if spans is None else Per.EXPERT, 4 * GROUP)


@cache
def _gather(name: str) -> Any:
    @compile_task(_ARGUMENTS)
    def gather_task(op: Any, task: int, num_rows: int, scratch: int) -> None:
        first, end = rows_of_task(op.spans, task, num_rows)
        for row in range(first, end):
            tile, within = divmod(as_ints(op.sources)[row] if op.sources else row, _ROWS)
            source = op.given + (tile * op.given_groups * _ROWS + within) * GROUP * 4
            for group in range(op.num_groups):
                values = source + group * _ROWS * GROUP * 4
                if op.order:
                    values = scratch
                    for i in range(GROUP):
                        other, place = divmod(as_ints(op.order)[group * GROUP + i], GROUP)
                        as_floats(scratch)[i] = as_floats(source)[other * _ROWS * GROUP + place] if other >= 0 else 0
                put_inputs(name, op.out, op.num_groups, row, group, load(values, 0), load(values, LANES))

    return gather_task
