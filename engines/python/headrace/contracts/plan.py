"""What preparation decides about a model before any worker loads it."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class LoadPlan:
    weights_dir: str
    backend: str
    num_threads: int  # This and the memory are one worker's share.
    memory_bytes: int
    cache_share: float  # Of the memory that the weights leave.
