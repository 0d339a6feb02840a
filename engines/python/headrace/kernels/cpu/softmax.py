"""The online softmax of attention. A query's state is its weighted sum of values, and what that is to be divided by.

A state's `sums` are GROUP floats: partial denominators in the first vector, and then the highest score so far.
"""

from typing import Any

import numpy as np

from headrace.kernels.cpu.emit import LANES
from headrace.kernels.cpu.formats import GROUP
from headrace.kernels.cpu.formats.base import INPUT_SCALE
from headrace.kernels.cpu.jit import helper
from headrace.kernels.cpu.kv_cache import BLOCK_SIZE
from headrace.kernels.cpu.memory import as_floats, as_longs
from headrace.kernels.cpu.streams import NUM_STREAMS
from headrace.kernels.cpu.vectors import (
    capped,
    exp,
    exp_to_zero,
    filled,
    if_at_least,
    lane_numbers,
    largest,
    load,
    maximum,
    multiply_add,
    rough_exp,
    store,
)

SPAN = NUM_STREAMS  # Blocks between two updates of the softmax.
_LOWEST = np.float32(-3e38)  # Finite, so that a fully masked span leaves the softmax unchanged.


@helper
def clear(state: int, head_size: int) -> None:
    for i in range(0, GROUP + head_size, LANES):
        store(state, i, 0.0)
    as_floats(state)[LANES] = _LOWEST


@helper
def merge(total: int, part: int, head_size: int) -> None:
    """A part in which all was masked changes nothing."""
    own_peak, other_peak = as_floats(total)[LANES], as_floats(part)[LANES]
    peak = max(own_peak, other_peak)
    own, other = exp(filled(own_peak - peak)), exp(filled(other_peak - peak))
    store(total, 0, multiply_add(load(total, 0), own, load(part, 0) * other))
    for i in range(GROUP, GROUP + head_size, LANES):
        store(total, i, multiply_add(load(total, i), own, load(part, i) * other))
    as_floats(total)[LANES] = peak


@helper
def raise_peak(op: Any, state: int, seen: int, scores: int, first_block: int, end_block: int) -> None:
    """Masks a query's scores in one span, and rescales its state to the new maximum.

    `seen` has its first and last visible position.
    """
    first, last, stride = as_longs(seen)[0], as_longs(seen)[1], op.tile_rows * GROUP * 4
    if op.cap or first_block * BLOCK_SIZE < first or last + 1 < end_block * BLOCK_SIZE:
        for block in range(first_block, end_block):
            row, start = scores + (block & SPAN - 1) * stride, block * BLOCK_SIZE
            for i in (0, LANES):
                own, position = capped(load(row, i), op.cap) if op.cap else load(row, i), lane_numbers() + (start + i)
                store(row, i, if_at_least(position, first, if_at_least(last, position, own, -np.inf), -np.inf))
    old_peak = as_floats(state)[LANES]
    lows = highs = filled(old_peak)
    for block in range(first_block, end_block):
        row = scores + (block & SPAN - 1) * stride
        lows, highs = maximum(load(row, 0), lows), maximum(load(row, LANES), highs)
    peak = as_floats(state)[LANES] = largest(maximum(lows, highs))
    if peak > old_peak > _LOWEST:
        factor = exp(filled(old_peak - peak))
        store(state, 0, load(state, 0) * factor)
        for i in range(GROUP, GROUP + op.head_size, LANES):
            store(state, i, load(state, i) * factor)


@helper
def weigh(state: int, scores: int) -> None:
    """Turns a query's scores in one block into weights."""
    peak = as_floats(state)[LANES]
    low, high = exp_to_zero(load(scores, 0) - peak), exp_to_zero(load(scores, LANES) - peak)
    store(state, 0, load(state, 0) + (low + high))
    store(scores, 0, low)
    store(scores, LANES, high)


@helper
def weigh_for_int8(state: int, scores: int, low_scales: Any, high_scales: Any, packed: int) -> None:
    """As `weigh`, times the values' scales. The largest goes to `packed`, for `put_attention_weights`."""
    peak = as_floats(state)[LANES]
    low, high = rough_exp(load(scores, 0) - peak), rough_exp(load(scores, LANES) - peak)
    store(state, 0, load(state, 0) + (low + high))
    low, high = low * low_scales, high * high_scales
    store(scores, 0, low)
    store(scores, LANES, high)
    as_floats(packed + INPUT_SCALE)[0] = largest(maximum(low, high))
