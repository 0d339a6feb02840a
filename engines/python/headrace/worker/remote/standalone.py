"""A standalone worker, for frontends to attach to."""

import logging
import os
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from headrace.contracts.errors import ConfigError
from headrace.contracts.plan import PoolPlan
from headrace.worker.protocol.channel import Channel, splice
from headrace.worker.protocol.frames import PROTOCOL_VERSION, FromWorker, Load, LoadFailed, Ready

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2


def serve_alone(load: Load, pool: PoolPlan, path: Path) -> NoReturn:
    """Each frontend gets a fresh worker, because the previous worker may be stuck, or hold requests and adapters."""
    with _listening(path) as listener:
        while True:
            with _started(load, pool) as (process, worker):
                ready = worker.read(FromWorker)
                if not isinstance(ready, Ready):
                    raise ConfigError(ready.message if ready else f"The worker exited with status {process.wait()}.")
                log.info("The worker is ready at %s", path)
                with _next_frontend(listener, process) as frontend:
                    log.info("A frontend has attached")
                    frontend.send([ready])
                    splice(frontend, worker)
            log.info("The frontend or the worker has gone, so the model is loaded afresh")


@contextmanager
def _listening(path: Path) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as probe:
        try:
            if path.is_socket() and probe.connect_ex(str(path)):  # A stale socket, left by a killed worker.
                path.unlink()
            listener.bind(str(path))
        except OSError as error:
            raise ConfigError(f"Cannot listen on {path}: {error}") from error
        try:
            path.chmod(0o600)
            listener.listen()
            listener.settimeout(_POLL_SECONDS)
            yield listener
        finally:
            path.unlink(missing_ok=True)


@contextmanager
def _started(load: Load, pool: PoolPlan) -> Iterator[tuple[subprocess.Popen[bytes], Channel]]:
    """The worker inherits this terminal, so that a handler's `breakpoint()` works."""
    ours, theirs = socket.socketpair()
    with theirs:
        command = [pool.python, "-uP", "-m", "headrace.worker", str(theirs.fileno())]
        process = subprocess.Popen(command, pass_fds=[theirs.fileno()], env=os.environ | pool.environment)
    try:
        with ours:
            worker = Channel(ours)
            worker.send([load])
            yield process, worker
    finally:
        process.kill()
        process.wait()


@contextmanager
def _next_frontend(listener: socket.socket, process: subprocess.Popen[bytes]) -> Iterator[Channel]:
    while process.poll() is None:
        try:
            connection, _ = listener.accept()
        except TimeoutError:
            continue
        with connection:
            frontend, first = Channel(connection), None
            with suppress(ValueError):
                first = frontend.read(Load)
            if first and first.protocol_version == PROTOCOL_VERSION and not frontend.has_data(0):
                yield frontend
                return
            frontend.send([LoadFailed("The frontend and the worker are from different releases of Headrace.", "OTHER")])
            frontend.hang_up()
    raise ConfigError(f"The worker exited with status {process.returncode}.")
