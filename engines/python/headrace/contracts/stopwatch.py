"""Measures where a request's time in a worker goes."""

import time
from dataclasses import dataclass
from enum import Enum, auto


class Phase(Enum):
    PREPROCESS = auto()
    QUEUE = auto()
    PREFILL = auto()
    DECODE = auto()
    POSTPROCESS = auto()


@dataclass(frozen=True, slots=True)
class Phases:
    """A request's time by phase. The remainder was spent in a queue, here or in the frontend."""

    preprocess_seconds: float
    prompt_seconds: float
    decode_seconds: float
    postprocess_seconds: float


class Stopwatch:
    """Starts when it is constructed. A phase may be entered many times."""

    def __init__(self) -> None:
        self.phase = Phase.PREPROCESS
        self._since = time.perf_counter()
        self._seconds = dict.fromkeys(Phase, 0.0)

    def enter(self, phase: Phase, at: float | None = None) -> None:
        """Switches phase now, or `at` an earlier value of `time.perf_counter`."""
        at = at or time.perf_counter()
        self._seconds[self.phase] += at - self._since
        self.phase, self._since = phase, at

    def read(self) -> Phases:
        self.enter(self.phase)
        return Phases(*(seconds for phase, seconds in self._seconds.items() if phase is not Phase.QUEUE))
