"""A proxy that the frontend starts in place of a worker, to reach a standalone worker at `option.worker_address`."""

import logging
import socket

from headrace.contracts.errors import ConfigError
from headrace.worker.protocol.channel import Channel, splice
from headrace.worker.protocol.frames import Load

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2


def attach(frontend: Channel, load: Load, path: str) -> None:
    """Returns when either side disconnects. The frontend supervises this process like any other worker."""
    log.info("Waiting for the worker at %s", path)
    while not frontend.has_data(_POLL_SECONDS):  # Before Ready, a readable socket means that the frontend closed it.
        with socket.socket(socket.AF_UNIX) as connection:
            try:
                connection.connect(path)
            except (FileNotFoundError, ConnectionRefusedError):
                continue
            except OSError as error:
                raise ConfigError(f"option.worker_address={path}: {error}") from error
            worker = Channel(connection)
            worker.send([load])
            splice(frontend, worker)
            return
