"""Lets threads with long work take turns, so that none of them holds up the rest, and each can be cancelled."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

_PARSED_BYTES_A_SECOND = 20e6


class Cancelled(BaseException):
    """Unwinds work that nobody waits for. Like KeyboardInterrupt, it passes the handlers of ordinary errors."""


@dataclass(eq=False, slots=True)
class _Taker:
    turns: "Turns"
    is_cancelled: Callable[[], bool]
    seconds: float  # Its virtual time, as in fair queuing.
    since: float = 0.0


_current: ContextVar[_Taker | None] = ContextVar("taker", default=None)


def checkpoint() -> None:
    """Gives way to a thread that has had less time, and may raise Cancelled. Outside `Turns.taking` it does nothing."""
    if taker := _current.get():
        taker.turns._pass_on(taker)


@contextmanager
def standing_aside() -> Iterator[None]:
    """For a wait, during which the others may as well go on."""
    if taker := _current.get():
        taker.turns._leave(taker)
    yield
    if taker:
        taker.turns._join(taker)


class Turns:
    """One thread runs at a time, up to its next `checkpoint`. Then the one that has had the least time goes on."""

    def __init__(self) -> None:
        self.num_taken = 0
        self._takers: list[_Taker] = []
        self._holder: _Taker | None = None
        self._seconds = 0.0  # The virtual time of a thread that has had exactly its share.
        self._changed = threading.Condition()

    @property
    def num_waiting(self) -> int:
        return max(0, len(self._takers) - 1)

    @contextmanager
    def taking(self, is_cancelled: Callable[[], bool], num_bytes: int = 0) -> Iterator[None]:
        """A newcomer starts with its share, plus the time to parse its body's bytes."""
        taker = _Taker(self, is_cancelled, self._seconds + num_bytes / _PARSED_BYTES_A_SECOND)
        previous = _current.set(taker)
        try:
            self._join(taker)
            yield
        finally:
            _current.reset(previous)
            self._leave(taker)

    def _join(self, taker: _Taker) -> None:
        with self._changed:
            taker.seconds = max(taker.seconds, self._seconds)
            self._takers.append(taker)
            self._holder = self._holder or taker
            self._wait(taker)

    def _pass_on(self, taker: _Taker) -> None:
        with self._changed:
            self._charge(taker)
            self._choose()
            self._wait(taker)

    def _leave(self, taker: _Taker) -> None:
        with self._changed:
            if taker in self._takers:
                self._charge(taker)
                self._takers.remove(taker)
                self._choose()

    def _charge(self, taker: _Taker) -> None:
        seconds = time.perf_counter() - taker.since
        taker.seconds += seconds
        self._seconds += seconds / len(self._takers)

    def _choose(self) -> None:
        previous = self._holder
        self._holder = min(self._takers, key=lambda taker: (not taker.is_cancelled(), taker.seconds), default=None)
        self.num_taken += 1
        if self._holder is not previous:
            self._changed.notify_all()

    def _wait(self, taker: _Taker) -> None:
        self._changed.wait_for(lambda: self._holder is taker)
        taker.since = time.perf_counter()
        if taker.is_cancelled():
            raise Cancelled
