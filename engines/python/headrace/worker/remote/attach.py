"""What the frontend starts in place of a worker that runs alone, at `option.worker_address`."""

import logging
import socket

from headrace.contracts.errors import ConfigError
from headrace.worker.protocol.channel import Channel, splice
from headrace.worker.protocol.frames import Load

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2


def attach(frontend: Channel, load: Load, path: str) -> None:
    """Returns when either side has gone. To the frontend this process is the worker, so it is supervised as any is."""
    log.info("Waiting for the worker at %s", path)
    while not frontend.has_data(_POLL_SECONDS):  # Before Ready, that can only be its end.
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
