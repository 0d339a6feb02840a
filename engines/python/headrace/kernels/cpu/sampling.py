"""Picks a token from one row of float32 logits, without sorting it.

The rows given here are padded to whole vectors with minus infinity.
"""

import math
from typing import Any

import numpy as np

from headrace.kernels.cpu.emit import LANES
from headrace.kernels.cpu.jit import helper, kernel
from headrace.kernels.cpu.vectors import exp, filled, if_at_least, largest, load, maximum, store, total


@kernel
def copy_logits(logits: Any, row: Any) -> Any:
    """Copies logits into a padded row. Returns their maximum, which is not finite if the logits are unusable."""
    broken = False
    for i in range(len(logits)):
        row[i] = logits[i]
        broken |= logits[i] != logits[i]
    return np.float32(np.nan) if broken else _peak(row)


@kernel
def keep_allowed(row: Any, words: Any, floor: Any) -> None:
    """Applies a token bitmask, `words`. Allowed tokens get a logit of at least `floor`."""
    for number in range(len(words)):
        part, word = row[32 * number : 32 * number + 32], words[number]
        for bit in range(len(part)):
            part[bit] = max(part[bit], floor) if (word >> np.uint32(bit)) & 1 else np.float32(-np.inf)


@kernel
def shuffle_front(ids: Any, draws: Any) -> None:
    """Fills `ids` with the first places of a Fisher-Yates shuffle, one for each draw."""
    for i in range(len(ids)):
        ids[i] = i
    for i in range(min(len(draws), len(ids))):
        other = i + draws[i] % (len(ids) - i)
        ids[i], ids[other] = ids[other], ids[i]


@kernel
def log_sum_exp(row: Any) -> Any:
    peak, sums = _peak(row), filled(0.0)
    for i in range(0, len(row), LANES):
        sums = sums + exp(load(row.ctypes.data, i) - peak)
    return peak + np.log(total(sums))


@kernel
def find_best(row: Any, best: Any) -> None:
    """Top-k: fills `best` with the ids of the largest logits, in order. Ties go to the lowest id."""
    count = 0
    for first in range(0, len(row), LANES):
        if count == len(best) and largest(load(row.ctypes.data, first)) <= row[best[-1]]:
            continue
        for token in range(first, first + LANES):
            if count == len(best) and row[token] <= row[best[-1]]:
                continue
            count = min(count + 1, len(best))
            place = count - 1
            while place > 0 and row[best[place - 1]] < row[token]:
                best[place] = best[place - 1]
                place -= 1
            best[place] = token


@kernel
def keep_candidates(
    row: Any, ids: Any, spare: Any, temperature: float, top_k: int, top_p: float, min_p: float, typical_p: float
) -> int:
    """Applies the filters. Leaves the survivors at the front of `ids`, their weights in `row`, and returns how many.

    Each filter keeps at least one token, and every token that ties with the last one it needs.
    """
    peak = _peak(row)
    for i in range(0, len(row), LANES):
        store(row.ctypes.data, i, exp((load(row.ctypes.data, i) - peak) * (1 / temperature)))
    floor = np.float32(1e-37)
    if top_k < len(row):
        spare[:] = 1
        floor = max(floor, _cutoff(row, spare, len(row), top_k))
    mass = _mass_from(row, row, len(row), floor)
    # Tokens under this bound cannot add up to the tail that top-p drops, so the search below need not see them.
    floor = max(floor, np.float32((1 - top_p) * mass / len(row) / 2))
    count = 0
    for first in range(0, len(row), LANES):
        if largest(load(row.ctypes.data, first)) >= floor:
            for token in range(first, first + LANES):
                weight = row[token]
                ids[count], row[count] = token, weight
                count += weight >= floor
    _clear_tail(row, count)
    nucleus = _cutoff(row, row, count, top_p * mass) if top_p < 1 else np.float32(0)
    count = _keep(row, ids, row, count, max(nucleus, np.float32(min_p)))
    if typical_p < 1:
        mass = _mass_from(row, row, count, np.float32(0))
        _measure_typicality(row, count, mass, spare)
        count = _keep(row, ids, spare, count, _cutoff(spare, row, count, typical_p * mass))
    return count


@kernel
def draw(weights: Any, ids: Any, count: int, seed: Any, position: int) -> int:
    """Gumbel-max sampling: the argmax of weight / exponential noise. The noise is a hash of seed, position and id."""
    stream = _scramble(_scramble(seed) + np.uint64(position))
    best, winner = 0.0, ids[0]
    for i in range(count):
        bits = _scramble(stream + np.uint64(ids[i]) * np.uint64(0x9E3779B97F4A7C15))
        uniform = (np.int64(bits >> np.uint64(12)) + 0.5) * 2.0**-52
        if weights[i] > best * uniform:  # The noise is at least `uniform`, so most tokens need no logarithm.
            score = weights[i] / -math.log1p(-uniform)
            if score > best:
                best, winner = score, ids[i]
    return winner


@helper
def _scramble(bits: Any) -> Any:
    """SplitMix64's finaliser."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@helper
def _peak(row: Any) -> Any:
    peak = filled(-np.inf)
    for i in range(0, len(row), LANES):
        peak = maximum(load(row.ctypes.data, i), peak)
    return largest(peak)


@helper
def _mass_from(keys: Any, masses: Any, count: int, bound: Any) -> Any:
    sums = filled(0.0)
    for i in range(0, count, LANES):
        sums = sums + if_at_least(load(keys.ctypes.data, i), bound, load(masses.ctypes.data, i), 0.0)
    return total(sums)


@helper
def _cutoff(keys: Any, masses: Any, count: int, wanted: float) -> Any:
    """The largest bound such that the tokens whose key reaches it have the `wanted` mass. Keys lie in [0, 1]."""
    wanted = max(wanted, 1e-40)  # Even a share of 0 takes one token.
    low, high = 0, 0x3F800000  # Floats in [0, 1] sort as their bits do.
    while low < high:
        middle = (low + high + 1) // 2
        if _mass_from(keys, masses, count, np.uint32(middle).view(np.float32)) >= wanted:
            low = middle
        else:
            high = middle - 1
    return np.uint32(low).view(np.float32)


@helper
def _keep(weights: Any, ids: Any, keys: Any, count: int, bound: Any) -> int:
    kept = 0
    for i in range(count):
        survives = keys[i] >= bound
        ids[kept], weights[kept] = ids[i], weights[i]
        kept += survives
    _clear_tail(weights, kept)
    return kept


@helper
def _clear_tail(weights: Any, count: int) -> None:
    """Zeroes the rest of the last vector, since sums read whole vectors."""
    weights[count : count + LANES] = 0


@helper
def _measure_typicality(weights: Any, count: int, mass: Any, keys: Any) -> None:
    """Fills `keys` with values in (0, 1] that fall as a token's surprisal lies further from the entropy."""
    mean = 0.0
    for i in range(count):
        keys[i] = np.log(weights[i])
        mean += weights[i] / mass * keys[i]
    for i in range(count):
        keys[i] = 1 / (1 + abs(keys[i] - mean))
