"""Routes each row to its top-k experts, and combines their outputs.

A slot is one row sent to one expert. An expert's slots are consecutive, and begin at a row tile: they are its span.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.kernels.cpu.emit import LANES
from headrace.kernels.cpu.formats import WeightFormat
from headrace.kernels.cpu.jit import helper
from headrace.kernels.cpu.memory import as_floats, as_ints, as_longs
from headrace.kernels.cpu.program import BAND_ROWS, Operation, Per, compile_task, record
from headrace.kernels.cpu.vectors import exp, filled, load, multiply_add, sigmoid, store

_TABLES = ("num_experts", "num_active", "tile_rows", "slots", "shares", "spans", "sources")
_RULES = ("renormalises", "uses_sigmoid", "num_groups", "num_active_groups", "choice_bias", "expert_scales")
_ARGUMENTS = record(*_TABLES, "given", "width", "out")
_CHOICE_ARGUMENTS = record(*_TABLES, *_RULES, "given", "width", floats=["scale"])
_LOWEST = np.float32(-3e38)


class RoutingTables:
    """They lie at fixed addresses, and each MoE layer refills them."""

    def __init__(self, form: WeightFormat, max_rows: int, num_experts: int, num_active: int) -> None:
        self.max_slots = max_rows * num_active + num_experts * form.tile_rows
        self._num_active = num_active
        self.spans = np.zeros((num_experts, 3), np.int64)  # For each expert in use: index, first slot, count.
        self.sources = np.zeros(self.max_slots, np.int32)  # Each slot's row.
        by_row = (np.zeros((max_rows, num_active), kind) for kind in (np.int32, np.float32))
        values = (num_experts, num_active, form.tile_rows, *by_row, self.spans, self.sources)
        self._arguments = dict(zip(_TABLES, values, strict=True))

    def most_experts(self, num_rows: int) -> int:
        return min(len(self.spans), num_rows * self._num_active)

    def choose(self, scores: NDArray[np.float32], rules: Mapping[str, Any]) -> list[Operation]:
        """`rules` are the fields of a `layers.moe.Routing`, with `choice_bias` and `expert_scales`."""
        arguments = {**self._arguments, "given": scores, "width": scores.shape[1], "out": 0}
        return [
            Operation(_choose(), {**rules, **arguments}, 1, Per.BAND, 8 * scores.shape[1]),
            Operation(_sort(), arguments, 1, Per.STEP, 8 * len(self.spans)),
        ]

    def combine(self, results: NDArray[np.float32], out: NDArray[np.float32]) -> Operation:
        return Operation(
            _combine(), {**self._arguments, "given": results, "width": out.shape[1], "out": out}, 1, Per.BAND
        )


@helper
def rows_of_task(spans: int, task: int, num_rows: int) -> tuple[int, int]:
    """The first row and the end: of an expert's span if there are spans, and otherwise of a band."""
    if spans:
        return as_longs(spans)[3 * task + 1], as_longs(spans)[3 * task + 1] + as_longs(spans)[3 * task + 2]
    return task * BAND_ROWS, min(num_rows, (task + 1) * BAND_ROWS)


@helper
def _take_best(keys: Any, first: int, end: int) -> tuple[int, Any]:
    """The index of the largest key, and that key, which it strikes out. The keys hold no NaN."""
    best, key = first, keys[first]
    for index in range(first + 1, end):
        if keys[index] > key:
            best, key = index, keys[index]
    keys[best] = -np.inf
    return best, key


@helper
def _keep_best_groups(op: Any, keys: Any, group_keys: Any) -> None:
    size = op.num_experts // op.num_groups
    for group in range(op.num_groups):
        best, key = _take_best(keys, group * size, (group + 1) * size)
        second, second_key = _take_best(keys, group * size, (group + 1) * size)
        keys[second], keys[best], group_keys[group] = second_key, key, max(key + second_key, _LOWEST)
    for _ in range(op.num_active_groups):
        _take_best(group_keys, 0, op.num_groups)
    for expert in range(op.num_experts):
        if group_keys[expert // size] >= _LOWEST:
            keys[expert] = _LOWEST


@helper
def _activate(op: Any, row: int) -> Any:
    """A sigmoid or a softmax's exponentials, in place. Returns what they still must be divided by."""
    scores, peak, whole = as_floats(row), as_floats(row)[0], np.float32(0)
    for expert in range(op.num_experts):
        peak = max(peak, scores[expert])
    for i in range(0, op.width, LANES):
        store(row, i, sigmoid(load(row, i)) if op.uses_sigmoid else exp(load(row, i) - peak))
    for expert in range(op.num_experts):
        whole += scores[expert]
    return np.float32(1) if op.uses_sigmoid else whole


@cache
def _choose() -> Any:
    @compile_task(_CHOICE_ARGUMENTS)
    def choose_task(op: Any, task: int, num_rows: int, scratch: int) -> None:
        """Leaves the top experts' indices in `slots`, and their routing weights in `shares`."""
        keys, slots, shares = as_floats(scratch), as_ints(op.slots), as_floats(op.shares)
        for row in range(task * BAND_ROWS, min(num_rows, (task + 1) * BAND_ROWS)):
            scores, whole = as_floats(op.given + row * op.width * 4), _activate(op, op.given + row * op.width * 4)
            for expert in range(op.num_experts):
                key = scores[expert] + as_floats(op.choice_bias)[expert] if op.choice_bias else scores[expert]
                keys[expert] = key if key > _LOWEST else _LOWEST  # Even with NaN scores, no expert is chosen twice.
            if op.num_groups > 1:
                _keep_best_groups(op, keys, as_floats(scratch + op.width * 4))
            first, chosen = row * op.num_active, np.float32(1e-20)
            for pair in range(first, first + op.num_active):
                slots[pair] = _take_best(keys, 0, op.num_experts)[0]
                chosen += scores[slots[pair]]
            for pair in range(first, first + op.num_active):
                share = scores[slots[pair]] / (chosen if op.renormalises else whole) * op.scale
                shares[pair] = share * as_floats(op.expert_scales)[slots[pair]] if op.expert_scales else share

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
