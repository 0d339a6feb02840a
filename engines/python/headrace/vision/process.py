"""Owns a model's vision process, which starts with the first image, and again if it dies."""

import logging
import os
import socket
import subprocess
import sys
import weakref
from multiprocessing.connection import Connection
from typing import Any

import msgspec

from headrace.contracts.errors import ConfigError, GenerationError
from headrace.contracts.extras import has_pytorch, needs
from headrace.vision.files import ImageError
from headrace.vision.messages import Describe, Described, Encoded, Refused, Start, Started

log = logging.getLogger(__name__)


class VisionProcess:
    """Not thread-safe."""

    def __init__(self, start: Start, max_seconds: float) -> None:
        """`max_seconds` is for one image."""
        self._start, self._max_seconds = start, max_seconds
        self._connection: Connection | None = None
        self._started: Started | None = None

    def started(self) -> Started:
        """Raises ConfigError if the model's vision tower cannot be loaded."""
        return self._started or self._retrying(None)

    def ask(self, message: Describe) -> Any:
        if isinstance(answer := self._retrying(message), Refused):
            raise (ImageError if answer.is_clients_fault else GenerationError)(answer.reason)
        return answer

    def _retrying(self, message: Describe | None) -> Any:
        for _ in range(2):
            try:
                if not self._connection:
                    self._launch()
                return self._exchange(message) if message else self._started
            except (EOFError, OSError):
                log.warning("The vision process stopped")
                self._end()
        raise GenerationError("the vision process stopped twice, perhaps for lack of memory")

    def _launch(self) -> None:
        if not has_pytorch():
            raise ConfigError(f"its vision tower {needs('torch')}")
        log.info("Loading the vision tower")
        own, other = socket.socketpair()
        with own, other:
            command = [sys.executable, "-P", "-m", "headrace.vision", str(other.fileno())]
            variables = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[other.fileno()], env=variables)
            self._connection = Connection(own.detach())
        self._kill = weakref.finalize(self, _kill, process)
        if isinstance(answer := self._exchange(self._start), Refused):
            self._end()
            raise ConfigError(answer.reason)
        self._started = answer

    def _exchange(self, message: Start | Describe) -> Any:
        assert self._connection
        self._connection.send_bytes(msgspec.msgpack.encode(message))
        if not self._connection.poll(None if isinstance(message, Start) else self._max_seconds):
            self._end()
            advice = "Send a smaller one, or have option.mm_processor_kwargs or option.predict_timeout changed"
            raise ImageError(f"encoding it takes more than the limit of {self._max_seconds:.0f} seconds. {advice}")
        return msgspec.msgpack.decode(self._connection.recv_bytes(), type=Started | Described | Encoded | Refused)

    def _end(self) -> None:
        if self._connection:
            self._connection = None
            self._kill()


def _kill(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    process.wait()
