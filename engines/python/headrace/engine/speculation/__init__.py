"""Proposes draft tokens, which the engine then verifies in one step."""

from collections.abc import Mapping
from typing import Protocol

from headrace.engine.sequence import Sequence


class Proposer(Protocol):
    """A draft is only a guess: the large model's own logits choose every token."""

    def propose(self, limits: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """For some of these decoding sequences, up to that many tokens that may come next."""
        ...

    def learn(self, sequence: Sequence, num_drafted: int, num_accepted: int) -> None:
        """How the sequence's last draft fared."""
        ...

    def forget(self, sequence: Sequence) -> None:
        """It has ended, or been preempted."""
        ...
