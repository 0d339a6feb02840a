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
        """Ends the process when the socket closes, whatever its other threads are doing: none outlives the frontend."""
        frame: frames.Frame | None = self.read(_RECEIVED)
        return os._exit(0) if frame is None else frame

    def read(self, kinds: Any) -> Any:
        """None once the socket has closed."""
        with suppress(ConnectionError):
            return frames.read(self._stream, kinds)
        return None

    def has_data(self, timeout_seconds: float) -> bool:
        return bool(select.select([self._socket], [], [], timeout_seconds)[0])

    def send(self, messages: Iterable[frames.Frame]) -> None:
        """Writes them at once. Any thread may call it. A closed socket is the reader's to notice."""
        if data := b"".join(map(frames.encode, messages)):
            with self._write_lock, suppress(ConnectionError):
                self._socket.sendall(data)

    def copy_to(self, other: "Channel") -> None:
        """Until either closes, which closes the other."""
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
    """`address` is a socket's path, or the number of one that was inherited."""
    if address.isdecimal():
        os.set_inheritable(int(address), False)
        return Channel(socket.socket(fileno=int(address)))
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    return Channel(connection)


def start_vital_thread(name: str, loop: Callable[[], NoReturn]) -> None:
    """If the loop fails the process ends, and the frontend replaces it."""

    threading.Thread(target=vital(name)(loop), name=name, daemon=True).start()


@contextmanager
def vital(name: str) -> Iterator[None]:
    """For work whose failure would otherwise leave a request without its end."""
    try:
        yield
    except BaseException:
        log.critical("The %s thread failed", name, exc_info=True)
        os._exit(1)
