"""The rotary frequencies under each scaling. Those in `transformers` would cost an import of PyTorch."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.backends.native.architecture import Architecture


class Rotations(NamedTuple):
    tables: list[tuple[Any, float]]  # Radians a position for each pair of dimensions; a scale for cosines and sines.
    by_layer: list[int]


def rotations_of(shape: Architecture, config: Any, max_model_len: int) -> Rotations:
    """The scalings that depend on a sequence's length are fixed at `max_model_len`, so that cached keys stay valid."""
    ropes = [each for number, each in enumerate(shape.ropes) if each not in shape.ropes[:number]]
    tables = [_table(each, config.max_position_embeddings, shape.head_size, max_model_len) for each in ropes]
    return Rotations(tables, [ropes.index(each) for each in shape.ropes])


def _table(
    rope: Mapping[str, Any] | None, stated: int, head_size: int, max_model_len: int
) -> tuple[NDArray[np.float32], float]:
    if rope is None:
        return np.zeros(head_size // 2, np.float32), 1.0
    trained = rope.get("original_max_position_embeddings") or stated
    factor = rope.get("factor") or stated / trained
    exponents = np.arange(0, head_size, 2) / head_size
    plain = float(rope["rope_theta"]) ** -exponents
    frequencies, scale = plain, 1.0
    match rope["rope_type"]:
        case "linear":
            frequencies = plain / factor
        case "dynamic":
            stretch = 1 + factor * max(0, max_model_len / stated - 1)
            frequencies = plain * stretch ** (-exponents * head_size / (head_size - 2))
        case "llama3":
            turns = trained * plain / (2 * math.pi)
            frequencies = plain * np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / factor, 1])
        case "yarn":
            frequencies = plain * np.interp(
                np.arange(len(plain)), _yarn_ramp(rope, head_size, trained), [1, 1 / factor]
            )
            scale = rope.get("attention_factor") or _yarn_scale(rope, factor)
        case "longrope":
            frequencies = plain / rope["long_factor" if max_model_len > trained else "short_factor"]
            scale = rope.get("attention_factor") or math.sqrt(1 + math.log(max(1, factor), trained))
    return frequencies.astype(np.float32), scale


def _yarn_ramp(rope: Mapping[str, Any], head_size: int, trained: int) -> list[float]:
    """The pairs that turn `beta_fast` and `beta_slow` times over the trained length."""
    first, last = (
        head_size / 2 * math.log(trained / (2 * math.pi * turns), rope["rope_theta"])
        for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first = max(first, 0)
    return [first, max(min(last, head_size - 1), first + 1e-3)]


def _yarn_scale(rope: Mapping[str, Any], factor: float) -> float:
    growth = 0.1 * math.log(max(1, factor))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"]))
    return 1 + growth
