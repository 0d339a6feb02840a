"""`python -m headrace.worker SOCKET`: connects to the frontend and does what its first frame asks."""

import gc
import logging
import os
import signal
import sys
from typing import TYPE_CHECKING, NoReturn

from headrace.contracts.errors import ConfigError, NoModelError, is_out_of_memory
from headrace.contracts.extras import describe
from headrace.contracts.settings import Settings
from headrace.worker.context import WorkerContext, enter_context
from headrace.worker.logs import configure_log
from headrace.worker.protocol.channel import Channel, connect, start_vital_thread
from headrace.worker.protocol.frames import (
    PROTOCOL_VERSION,
    Follow,
    LimitCache,
    Load,
    LoadFailed,
    Order,
    Prepare,
    Prepared,
    Work,
)
from headrace.worker.remote.attach import attach
from headrace.worker.tether import tether

if TYPE_CHECKING:
    from headrace.worker.services.built_in import Service

log = logging.getLogger("headrace.worker")

_LOADING_GC_THRESHOLD = 100_000  # Imports make many objects and little garbage. Collecting less often saves 10%.


class Worker:
    """The heavy imports wait until a frame says which are needed."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._service: Service | None = None

    def run(self) -> None:
        first, usual = self._channel.receive(), gc.get_threshold()
        first, rank = (first.load, first.rank) if isinstance(first, Follow) else (first, 0)
        try:
            if not isinstance(first, Prepare | Load) or first.protocol_version != PROTOCOL_VERSION:
                raise ConfigError("The frontend and the worker are from different releases of Headrace.")
            configure_log(f"{first.model_name} rank {rank}" if rank else first.model_name)
            if isinstance(first, Load) and first.plan.worker_address:
                attach(self._channel, first, first.plan.worker_address)
                return
            if isinstance(first, Load) and Settings(first.plan.settings)["option.ray_address"]:
                from headrace.worker.remote.ray_placement import place

                place(self._channel, first)
                return
            start_vital_thread("reader", self._read)
            if isinstance(first, Prepare):
                from headrace.planning.prepare import prepare

                self._channel.send([Prepared(*prepare(first.url, first.defaults, first.overrides, first.num_models))])
                return
            gc.set_threshold(_LOADING_GC_THRESHOLD)
            self._service = _load(enter_context(first, rank, self._channel))
        except Exception as error:
            self._channel.send([_describe(error)])
            return
        gc.freeze()  # The loaded objects live for ever, so collections between steps need not walk them.
        gc.set_threshold(*usual)
        self._service.run(self._channel)

    def _read(self) -> NoReturn:
        while True:
            frame = self._channel.receive()
            if not (self._service and isinstance(frame, Work | LimitCache | Order)):
                raise RuntimeError(f"The frontend sent {type(frame).__name__} out of turn")
            self._service.accept(frame)


def _load(context: WorkerContext) -> "Service":
    if context.entry:
        from djl_python.hosting import load  # The one upward import, which pyproject.toml declares.

        return load(context)
    from headrace.worker.services.built_in import built_in_service

    return built_in_service(context)


def _describe(error: Exception) -> LoadFailed:
    if not isinstance(error, ConfigError):
        log.error("The model failed to load", exc_info=error)
    message = str(error) if isinstance(error, ConfigError) else describe(error)
    cause = "MEMORY" if is_out_of_memory(error) else "MISSING" if isinstance(error, NoModelError) else "OTHER"
    return LoadFailed(message.encode(errors="replace").decode(), cause)


def main() -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent process handles Ctrl-C.
    status = 1
    try:
        if "--tethered" in sys.argv:
            tether(sys.argv[1])
        Worker(connect(sys.argv[1])).run()
        status = 0
    except BaseException:  # Such as a handler's sys.exit().
        log.critical("The worker failed", exc_info=True)
    os._exit(status)  # The reader thread is still inside the socket's buffer, which an orderly exit would wait for.


if __name__ == "__main__":
    main()
