"""`python -m headrace.worker SOCKET`: connects to the frontend and does what its first frame asks."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from headrace.contracts.errors import ConfigError
from headrace.contracts.settings import Settings
from headrace.worker.channel import Channel, start_vital_thread
from headrace.worker.frames import PROTOCOL_VERSION, Cancel, Load, LoadFailed, Prepare, Prepared, Submit

log = logging.getLogger("headrace.worker")


class Worker:
    """The heavy imports wait until a frame says which are needed."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._accept: Callable[[Submit | Cancel], None] | None = None

    def run(self) -> None:
        first = self._channel.receive()
        start_vital_thread("reader", self._read)
        try:
            if not isinstance(first, Prepare | Load) or first.protocol_version != PROTOCOL_VERSION:
                raise ConfigError("The frontend and the worker are from different releases of Headrace.")
            if isinstance(first, Prepare):
                self._prepare(first)
                return
            serve = self._load(first)
        except Exception as error:
            if not isinstance(error, ConfigError):
                log.exception("The model failed to load")
            self._channel.send([LoadFailed(str(error) or type(error).__name__)])
            return
        try:
            serve()
        finally:
            log.critical("The engine failed", exc_info=True)
            os._exit(1)

    def _prepare(self, frame: Prepare) -> None:
        from headrace.backends.prepare import prepare

        model_dir = Path(frame.model_dir) if frame.model_dir else None
        self._channel.send(
            [Prepared(prepare(model_dir, Settings(frame.settings), frame.num_workers, frame.num_models))]
        )

    def _load(self, frame: Load) -> Callable[[], NoReturn]:
        settings = Settings(frame.settings)
        if frame.plan.backend == "native" and not settings["option.trust_remote_code"]:
            _hide_pytorch()
        from headrace.backends import load_runner
        from headrace.text.generator import Generator
        from headrace.worker.generation import GenerationService

        generator = Generator(load_runner(frame.plan, settings))
        generator.warm_up()
        service = GenerationService(self._channel, generator, frame.model_name, settings)
        self._accept = service.accept
        gc.freeze()  # What has been loaded stays. Collections between steps need not walk it.
        return service.run

    def _read(self) -> NoReturn:
        while True:
            frame = self._channel.receive()
            if not (self._accept and isinstance(frame, Submit | Cancel)):
                raise RuntimeError(f"The frontend sent {type(frame).__name__} out of turn")
            self._accept(frame)


def _hide_pytorch() -> None:
    """`transformers` imports PyTorch if it can, at a cost of seconds and 300 MB. A tokenizer does without."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")


def main() -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group. The frontend decides.
    logging.basicConfig(format="%(asctime)s %(levelname)-5s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.addLevelName(logging.WARNING, "WARN")
    logging.getLogger("headrace").setLevel(logging.INFO)
    Worker(Channel(sys.argv[1])).run()
    os._exit(0)  # The reader thread is still inside the socket's buffer, which an orderly exit would wait for.


if __name__ == "__main__":
    main()
