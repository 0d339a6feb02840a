"""An image in a prompt, once a vision tower has encoded it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True, slots=True, eq=False)
class PromptImage:
    digest: bytes  # Of the image's file.
    features_digest: bytes  # For the prefix cache: another processor, or machine, may encode the file otherwise.
    positions: "NDArray[np.int64]"  # Of its tokens in the prompt, ascending. Separators may lie between them.
    features: "NDArray[np.float32]"  # [token, layer, dimension]: its embedding, then what early layers add (DeepStack).
    rope_offsets: "NDArray[np.int64] | None"  # M-RoPE's 3 positions, from 0, for `start` to `end` inclusive.
    is_bidirectional: tuple[bool, bool]  # Whether its consecutive tokens see each other: in full and in window layers.

    @property
    def start(self) -> int:
        return int(self.positions[0])

    @property
    def end(self) -> int:
        return int(self.positions[-1]) + 1
