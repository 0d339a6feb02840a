"""Makes a worker's log lines look like the frontend's."""

import logging
import os
import sys


class _Adopted(logging.Logger):
    """For a library that would give itself a handler in a format of its own, and pass its records on only under CI."""

    propagate = property(lambda _: True, lambda *_: None)  # type: ignore[assignment]

    def addHandler(self, hdlr: logging.Handler) -> None:
        if type(hdlr) is not logging.StreamHandler:
            super().addHandler(hdlr)


def configure_log(model_name: str) -> None:
    layout = f"%(asctime)s %(levelname)-5s {model_name.replace('%', '%%')}: %(message)s"
    logging.basicConfig(format=layout, datefmt="%Y-%m-%d %H:%M:%S")
    logging.addLevelName(logging.WARNING, "WARN")
    logging.getLogger("headrace").setLevel(logging.INFO)
    for name in ("transformers", "huggingface_hub"):
        logging.getLogger(name).__class__ = _Adopted
    for name in ("httpx", "httpx2"):  # They would report each request to the Hub.
        logging.getLogger(name).setLevel(logging.WARNING)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
