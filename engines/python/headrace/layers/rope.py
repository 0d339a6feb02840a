"""RoPE's frequencies under each scaling. Those in `transformers` would cost an import of PyTorch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "longrope", "llama3", "proportional")


@dataclass(frozen=True, slots=True)
class Rope:
    """The kernels rotate dimension i of a head with dimension i + head_size / 2, for every i in its first half.

    Partial RoPE needs no more: `head_order` moves its pairs there, and the other dimensions get a frequency of zero.
    """

    parameters: Mapping[str, Any] = field(hash=False)  # The config's `rope_parameters`.
    head_size: int
    rotary_size: int  # How many of a head's dimensions are rotated. 0 in a layer with no RoPE.
    max_position_embeddings: int
    sections: tuple[int, ...] = ()  # M-RoPE: how many pairs turn with an image's time, height and width.

    def partial(self) -> "Rope":
        """For the families that honour `partial_rotary_factor`."""
        return replace(self, rotary_size=int(self.head_size * (self.parameters.get("partial_rotary_factor") or 1)))

    @property
    def head_order(self) -> tuple[range, ...]:
        """In which a query's and a key's stored dimensions are loaded. Their dot product does not depend on it."""
        rotary, middle = self.rotary_size, (self.head_size + self.rotary_size) // 2
        if rotary in (0, self.head_size):
            return (range(self.head_size),)
        return range(rotary // 2), range(rotary, middle), range(rotary // 2, rotary), range(middle, self.head_size)

    def table(self, max_model_len: int) -> NDArray[np.float32]:
        """[3, head_size / 2]: each pair's radians a position, a factor for its cosine and sine, and its M-RoPE axis.

        The scalings that depend on a sequence's length are fixed at `max_model_len`, so that cached keys stay valid.
        """
        table = np.repeat(np.array([[0], [1], [0]], np.float32), self.head_size // 2, axis=1)
        if size := self.rotary_size:
            rotated = table[:, : size // 2]
            rotated[0], rotated[1] = _frequencies(self.parameters, self.max_position_embeddings, size, max_model_len)
            for axis, num_pairs in enumerate(self.sections[1:], start=1):  # The axes take turns.
                rotated[2, axis : 3 * num_pairs : 3] = axis
        return table


def _frequencies(
    rope: Mapping[str, Any], stated: int, rotary_size: int, max_model_len: int
) -> tuple[NDArray[np.float32], float]:
    trained = rope.get("original_max_position_embeddings") or stated
    factor = rope.get("factor") or stated / trained
    exponents = np.arange(0, rotary_size, 2) / rotary_size
    plain = float(rope["rope_theta"]) ** -exponents
    frequencies, scale = plain, 1.0
    match rope["rope_type"]:
        case "linear":
            frequencies = plain / factor
        case "proportional":
            num_rotating = int(rope.get("partial_rotary_factor", 1) * rotary_size // 2)
            frequencies = plain / factor * (np.arange(len(plain)) < num_rotating)
        case "dynamic":
            stretch = 1 + factor * max(0, max_model_len / stated - 1)
            frequencies = plain * stretch ** (-exponents * rotary_size / (rotary_size - 2))
        case "llama3":
            turns = trained * plain / (2 * math.pi)
            frequencies = plain * np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / factor, 1])
        case "yarn":
            frequencies = plain * np.interp(
                np.arange(len(plain)), _yarn_ramp(rope, rotary_size, trained), [1, 1 / factor]
            )
            scale = rope.get("attention_factor") or _yarn_scale(rope, factor)
        case "longrope":
            frequencies = plain / rope["long_factor" if max_model_len > trained else "short_factor"]
            scale = rope.get("attention_factor") or math.sqrt(1 + math.log(max(1, factor), trained))
    return frequencies.astype(np.float32), scale


def _yarn_ramp(rope: Mapping[str, Any], rotary_size: int, trained: int) -> list[float]:
    """The pairs that rotate `beta_fast` and `beta_slow` times over the trained length."""
    first, last = (
        rotary_size / 2 * math.log(trained / (2 * math.pi * turns), rope["rope_theta"])
        for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first = max(first, 0)
    return [first, max(min(last, rotary_size - 1), first + 1e-3)]


def _yarn_scale(rope: Mapping[str, Any], factor: float) -> float:
    growth = 0.1 * math.log(max(1, factor))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"]))
    return 1 + growth
