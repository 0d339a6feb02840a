"""`python -m headrace.vision FD`: the vision process. It answers one message at a time, until its socket closes.

It keeps PyTorch, and the decoding of untrusted pixels, out of the worker, whose steps go on meanwhile.
"""

import logging
import signal
import sys
from contextlib import suppress
from functools import lru_cache
from multiprocessing.connection import Connection
from typing import Any

import msgspec

from headrace.contracts.errors import HeadraceError, InvalidRequestError
from headrace.contracts.settings import Settings
from headrace.vision.files import ImageError
from headrace.vision.messages import Describe, Encode, Refused, Start
from headrace.vision.pixels import decode_image

log = logging.getLogger("headrace.vision")


class Answers:
    def __init__(self) -> None:
        self._inputs = lru_cache(maxsize=2)(self._process)  # An image is mostly described, and then encoded.

    def answer(self, message: Start | Describe | Encode) -> msgspec.Struct:
        if isinstance(message, Start):
            return self._start(message)
        inputs = self._inputs(message.data, message.is_low_detail)
        return self._tower.encode(inputs) if isinstance(message, Encode) else self._tower.describe(inputs)

    def _start(self, start: Start) -> msgspec.Struct:
        import transformers

        from headrace.vision.tower import Tower

        transformers.logging.set_verbosity_error()  # It would list the language model's weights as unused.
        transformers.logging.disable_progress_bar()
        self._tower = Tower(start.weights_dir, Settings(start.settings, are_tidy=True), start.share)
        return self._tower.started

    def _process(self, data: bytes, is_low_detail: bool) -> Any:
        image = decode_image(data, is_low_detail)
        try:
            return self._tower.process(image)
        except ValueError as error:  # As for a picture that is a thin line.
            raise ImageError(f"the model's processor does not take it: {error}") from error


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent process handles Ctrl-C.
    connection, answers = Connection(int(sys.argv[1])), Answers()
    with suppress(EOFError, ConnectionError):
        while True:
            message = msgspec.msgpack.decode(connection.recv_bytes(), type=Start | Describe | Encode)
            try:
                answer = answers.answer(message)
            except Exception as error:
                if not isinstance(error, HeadraceError | ImportError | OSError):
                    log.error("The vision tower failed", exc_info=error)
                answer = Refused(" ".join(str(error).split())[:500].rstrip("."), isinstance(error, InvalidRequestError))
            connection.send_bytes(msgspec.msgpack.encode(answer))


if __name__ == "__main__":
    main()
