"""Small operations on rows of float32, in place."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.kernels.cpu.emit import LANES
from headrace.kernels.cpu.memory import as_floats
from headrace.kernels.cpu.program import BAND_ROWS, Operation, Per, compile_task, record
from headrace.kernels.cpu.vectors import capped, filled, load, multiply_add, sigmoid, store


def softcap(logits: NDArray[np.float32], cap: float) -> Operation:
    return Operation(_softcap(), {"logits": logits, "width": logits.shape[1], "cap": cap}, BAND_ROWS, Per.BAND)


def add_gated(total: NDArray[np.float32], addend: NDArray[np.float32], gates: NDArray[np.float32]) -> Operation:
    """total += addend * sigmoid(the first value in that row of `gates`)"""
    arguments = {"total": total, "addend": addend, "width": total.shape[1], "gates": gates, "stride": gates.shape[1]}
    return Operation(_add_gated(), arguments, 1, Per.BAND)


@cache
def _softcap() -> Any:
    @compile_task(record("logits", "width", floats=["cap"]))
    def softcap_task(op: Any, row: int, num_rows: int, scratch: int) -> None:
        for i in range(row * op.width, min(num_rows, row + 1) * op.width, LANES):
            store(op.logits, i, capped(load(op.logits, i), op.cap))

    return softcap_task


@cache
def _add_gated() -> Any:
    @compile_task(record("total", "addend", "width", "gates", "stride"))
    def add_gated_task(op: Any, task: int, num_rows: int, scratch: int) -> None:
        for row in range(task * BAND_ROWS, min(num_rows, (task + 1) * BAND_ROWS)):
            gate = sigmoid(filled(as_floats(op.gates)[row * op.stride]))
            for i in range(row * op.width, (row + 1) * op.width, LANES):
                store(op.total, i, multiply_add(load(op.addend, i), gate, load(op.total, i)))

    return add_gated_task
