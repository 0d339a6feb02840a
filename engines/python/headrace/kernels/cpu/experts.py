"""Routes each row to its top-k experts, and combines their outputs.

A slot is one row sent to one expert. An expert's slots are consecutive, and begin at a row tile: they are its span.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.kernels.cpu.emit import LANES
from headrace.kernels.cpu.formats import WeightFormat
from headrace.kernels.cpu.memory import as_floats, as_ints, as_longs
from headrace.kernels.cpu.program import BAND_ROWS, Operation, Per, compile_task, record
from headrace.kernels.cpu.vectors import filled, load, multiply_add, store

_FIELDS = ("num_experts", "num_active", "renormalises", "tile_rows", "slots", "shares", "spans", "sources")
_ARGUMENTS = record(*_FIELDS, "given", "width", "out")


class Routing:
    """The routing tables. They lie at fixed addresses, and each MoE layer refills them."""

    def __init__(
        self, form: WeightFormat, max_rows: int, num_experts: int, num_active: int, renormalises: bool
    ) -> None:
        self.max_slots = max_rows * num_active + num_experts * form.tile_rows
        self._num_active = num_active
        self.spans = np.zeros((num_experts, 3), np.int64)  # For each expert in use: index, first slot, count.
        self.sources = np.zeros(self.max_slots, np.int32)  # Each slot's row.
        by_row = (np.zeros((max_rows, num_active), kind) for kind in (np.int32, np.float32))
        values = (num_experts, num_active, renormalises, form.tile_rows, *by_row, self.spans, self.sources)
        self._arguments = dict(zip(_FIELDS, values, strict=True))

    def most_experts(self, num_rows: int) -> int:
        return min(len(self.spans), num_rows * self._num_active)

    def choose(self, scores: NDArray[np.float32]) -> list[Operation]:
        arguments = {**self._arguments, "given": scores, "width": scores.shape[1], "out": 0}
        return [
            Operation(_choose(), arguments, 1, Per.BAND),
            Operation(_sort(), arguments, 1, Per.STEP, 8 * len(self.spans)),
        ]

    def combine(self, results: NDArray[np.float32], out: NDArray[np.float32]) -> Operation:
        return Operation(
            _combine(), {**self._arguments, "given": results, "width": out.shape[1], "out": out}, 1, Per.BAND
        )


@cache
def _choose() -> Any:
    @compile_task(_ARGUMENTS)
    def choose_task(op: Any, task: int, num_rows: int, scratch: int) -> None:
        """Softmax and top-k. Leaves the experts' indices in `slots`, and their routing weights in `shares`."""
        for row in range(task * BAND_ROWS, min(num_rows, (task + 1) * BAND_ROWS)):
            scores, first = as_floats(op.given + row * op.width * 4), row * op.num_active
            peak, sum_of_all, chosen = scores[0], np.float32(0), np.float32(0)
            for expert in range(op.num_experts):
                peak = max(peak, scores[expert])
            for expert in range(op.num_experts):
                scores[expert] = np.exp(scores[expert] - peak)
                sum_of_all += scores[expert]
            for pair in range(first, first + op.num_active):
                best, score = 0, np.float32(-1)
                for expert in range(op.num_experts):  # Even with NaN scores, no expert is chosen twice.
                    if scores[expert] > score or score < 0:
                        best, score = expert, scores[expert]
                as_ints(op.slots)[pair], as_floats(op.shares)[pair] = best, score
                chosen += score
                scores[best] = -1
            whole = chosen if op.renormalises else sum_of_all
            for pair in range(first, first + op.num_active):
                as_floats(op.shares)[pair] /= whole

    return choose_task


@cache
def _sort() -> Any:
    @compile_task(_ARGUMENTS)
    def sort_task(op: Any, task: int, num_rows: int, scratch: int) -> None:
        places, slots, spans = as_longs(scratch), as_ints(op.slots), as_longs(op.spans)
        for expert in range(op.num_experts):
            places[expert] = spans[3 * expert + 2] = 0
        for pair in range(num_rows * op.num_active):
            places[slots[pair]] += 1
        entry, first = 0, 0
        for expert in range(op.num_experts):
            count = places[expert]
            if count:
                spans[entry], spans[entry + 1], spans[entry + 2] = expert, first, count
                places[expert] = first
                entry, first = entry + 3, first + -(-count // op.tile_rows) * op.tile_rows
        for pair in range(num_rows * op.num_active):
            slot = places[slots[pair]]
            places[slots[pair]] += 1
            slots[pair], as_ints(op.sources)[slot] = slot, pair // op.num_active

    return sort_task


@cache
def _combine() -> Any:
    @compile_task(_ARGUMENTS)
    def combine_task(op: Any, task: int, num_rows: int, scratch: int) -> None:
        for row in range(task * BAND_ROWS, min(num_rows, (task + 1) * BAND_ROWS)):
            for i in range(0, op.width, LANES):
                mixed = filled(0.0)
                for pair in range(row * op.num_active, (row + 1) * op.num_active):
                    result = load(op.given, as_ints(op.slots)[pair] * op.width + i)
                    mixed = multiply_add(result, as_floats(op.shares)[pair], mixed)
                store(op.out, row * op.width + i, mixed)

    return combine_task
