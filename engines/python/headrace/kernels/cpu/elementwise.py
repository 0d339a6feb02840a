"""Small operations on rows of float32, in place."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.kernels.cpu.emit import LANES
from headrace.kernels.cpu.memory import as_floats, as_longs
from headrace.kernels.cpu.program import BAND_ROWS, Operation, Per, compile_task, record
from headrace.kernels.cpu.vectors import capped, filled, load, multiply_add, sigmoid, store


def softcap(logits: NDArray[np.float32], cap: float) -> Operation:
    return Operation(_softcap(), {"logits": logits, "width": logits.shape[1], "cap": cap}, BAND_ROWS, Per.BAND)


def add(
    total: NDArray[np.float32], addend: NDArray[np.float32], scale: float, gates: NDArray[np.float32] | None
) -> Operation:
    """total += addend * scale * sigmoid(the first value in that row of `gates`)"""
    arguments = {"total": total, "addend": addend, "width": total.shape[1], "gates": gates, "scale": scale}
    return Operation(_add(), {**arguments, "stride": 0 if gates is None else gates.shape[1]}, 1, Per.BAND)


def copy_columns(out: NDArray[np.float32], pieces: Sequence[tuple[NDArray[np.float32], range]]) -> Operation:
    """Fills each row of `out` from its start with those columns of other arrays, which must be whole vectors."""
    table = [(array.ctypes.data + 4 * columns.start, array.strides[0], len(columns)) for array, columns in pieces]
    arguments = {"out": out, "width": out.shape[1], "pieces": np.array(table, np.int64), "num_pieces": len(table)}
    return Operation(_copy_columns(), arguments, 1, Per.BAND)


@cache
def _softcap() -> Any:
    @compile_task(record("logits", "width", floats=["cap"]))
    def softcap_task(op: Any, row: int, num_rows: int, scratch: int) -> None:
        for i in range(row * op.width, min(num_rows, row + 1) * op.width, LANES):
            store(op.logits, i, capped(load(op.logits, i), op.cap))

    return softcap_task


@cache
def _add() -> Any:
    @compile_task(record("total", "addend", "width", "gates", "stride", floats=["scale"]))
    def add_task(op: Any, task: int, num_rows: int, scratch: int) -> None:
        for row in range(task * BAND_ROWS, min(num_rows, (task + 1) * BAND_ROWS)):
            factor = filled(op.scale)
            if op.gates:
                factor = factor * sigmoid(filled(as_floats(op.gates)[row * op.stride]))
            for i in range(row * op.width, (row + 1) * op.width, LANES):
                store(op.total, i, multiply_add(load(op.addend, i), factor, load(op.total, i)))

    return add_task


@cache
def _copy_columns() -> Any:
    @compile_task(record("out", "width", "pieces", "num_pieces"))
    def copy_task(op: Any, task: int, num_rows: int, scratch: int) -> None:
        for row in range(task * BAND_ROWS, min(num_rows, (task + 1) * BAND_ROWS)):
            place = row * op.width
            for number in range(op.num_pieces):
                piece = as_longs(op.pieces + 24 * number)
                for i in range(0, piece[2], LANES):
                    store(op.out, place + i, load(piece[0] + row * piece[1], i))
                place += piece[2]

    return copy_task
