"""Schedules long-running threads cooperatively and fairly, so that none starves the rest and each can be cancelled."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

_PARSED_BYTES_A_SECOND = 20e6


class Cancelled(BaseException):
    """Unwinds work that nobody waits for. Like KeyboardInterrupt, it bypasses `except Exception`."""


@dataclass(eq=False, slots=True)
class _Thread:
    turns: "Turns"
    is_cancelled: Callable[[], bool]
    seconds: float  # The thread's virtual time, as in fair queuing.
    since: float = 0.0


_current: ContextVar[_Thread | None] = ContextVar("taker", default=None)


def checkpoint() -> None:
    """Yields to a thread that has had less time, and may raise Cancelled. Outside `Turns.taking` it does nothing."""
    if thread := _current.get():
        thread.turns._yield_turn(thread)


@contextmanager
def standing_aside() -> Iterator[None]:
    """Gives up the turn during a blocking wait, so that other threads can run."""
    if thread := _current.get():
        thread.turns._leave(thread)
    yield
    if thread:
        thread.turns._join(thread)


class Turns:
    """One thread runs at a time, up to its next `checkpoint`. Then the thread with the least virtual time runs."""

    def __init__(self) -> None:
        self.num_taken = 0
        self._threads: list[_Thread] = []
        self._holder: _Thread | None = None
        self._seconds = 0.0  # The virtual time of a thread that has had exactly its share.
        self._changed = threading.Condition()

    @property
    def num_waiting(self) -> int:
        return max(0, len(self._threads) - 1)

    @contextmanager
    def taking(self, is_cancelled: Callable[[], bool], num_bytes: int = 0) -> Iterator[None]:
        """A new thread starts at the current virtual time, plus an estimate for parsing a body of `num_bytes`."""
        thread = _Thread(self, is_cancelled, self._seconds + num_bytes / _PARSED_BYTES_A_SECOND)
        previous = _current.set(thread)
        try:
            self._join(thread)
            yield
        finally:
            _current.reset(previous)
            self._leave(thread)

    def _join(self, thread: _Thread) -> None:
        with self._changed:
            thread.seconds = max(thread.seconds, self._seconds)
            self._threads.append(thread)
            self._holder = self._holder or thread
            self._wait(thread)

    def _yield_turn(self, thread: _Thread) -> None:
        with self._changed:
            self._charge(thread)
            self._choose()
            self._wait(thread)

    def _leave(self, thread: _Thread) -> None:
        with self._changed:
            if thread in self._threads:
                self._charge(thread)
                self._threads.remove(thread)
                self._choose()

    def _charge(self, thread: _Thread) -> None:
        seconds = time.perf_counter() - thread.since
        thread.seconds += seconds
        self._seconds += seconds / len(self._threads)

    def _choose(self) -> None:
        previous = self._holder
        self._holder = min(self._threads, key=lambda thread: (not thread.is_cancelled(), thread.seconds), default=None)
        self.num_taken += 1
        if self._holder is not previous:
            self._changed.notify_all()

    def _wait(self, thread: _Thread) -> None:
        self._changed.wait_for(lambda: self._holder is thread)
        thread.since = time.perf_counter()
        if thread.is_cancelled():
            raise Cancelled
