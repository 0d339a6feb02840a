"""The worker's end of its socket."""

import logging
import os
import select
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from headrace.worker.protocol import frames

log = logging.getLogger(__name__)

_RECEIVED = frames.ToWorker | frames.Follow | frames.Order


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._stream = self._socket.makefile("rb")
        self._write_lock = threading.Lock()

    def receive(self) -> frames.Frame:
        """Exits the process at once when the socket closes, so that no worker outlives its frontend."""
        frame: frames.Frame | None = self.read(_RECEIVED)
        return os._exit(0) if frame is None else frame

    def read(self, kinds: Any) -> Any:
        """Returns the next frame, which must be of the union `kinds`, or None once the socket has closed."""
        with suppress(ConnectionError):
            return frames.read(self._stream, kinds)
        return None

    def has_data(self, timeout_seconds: float) -> bool:
        return bool(select.select([self._socket], [], [], timeout_seconds)[0])

    def send(self, messages: Iterable[frames.Frame]) -> None:
        """Sends the frames in one write. Thread-safe. Ignores a closed socket, which the reader thread handles."""
        if data := b"".join(map(frames.encode, messages)):
            with self._write_lock, suppress(ConnectionError):
                self._socket.sendall(data)

    def copy_to(self, other: "Channel") -> None:
        """Forwards bytes until either socket closes, and then closes both."""
        with suppress(OSError):
            while data := self._stream.read1():
                other._socket.sendall(data)
        self.hang_up()
        other.hang_up()

    def hang_up(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)


def splice(one: Channel, other: Channel) -> None:
    threading.Thread(target=other.copy_to, args=[one], daemon=True).start()
    one.copy_to(other)


def connect(address: str) -> Channel:
    """`address` is a socket's path, or an inherited socket's file descriptor."""
    if address.isdecimal():
        os.set_inheritable(int(address), False)
        return Channel(socket.socket(fileno=int(address)))
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    return Channel(connection)


def start_vital_thread(name: str, loop: Callable[[], NoReturn]) -> None:
    """If the loop raises, the process exits, and the frontend replaces the worker."""

    threading.Thread(target=vital(name)(loop), name=name, daemon=True).start()


@contextmanager
def vital(name: str) -> Iterator[None]:
    """Exits the process if the wrapped work raises, because a request would otherwise never get its End."""
    try:
        yield
    except BaseException:
        log.critical("The %s thread failed", name, exc_info=True)
        os._exit(1)
