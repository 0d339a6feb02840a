"""Makes Python's log lines look like the frontend's."""

import json
import logging
import os
import sys
from datetime import UTC, datetime

LEVEL_VARIABLE, JSON_VARIABLE = "HEADRACE_LOG_LEVEL", "HEADRACE_LOG_JSON"  # The CLI sets them for its children.


class _PropagatingLogger(logging.Logger):
    """Sends a library's records to our handler. These libraries add their own, and propagate only under CI."""

    propagate = property(lambda _: True, lambda *_: None)

    def addHandler(self, hdlr: logging.Handler) -> None:
        if type(hdlr) is not logging.StreamHandler:
            super().addHandler(hdlr)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return json_line(record.levelname, super().format(record))


def json_line(level: str, message: str) -> str:
    time = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    return json.dumps({"timestamp": time, "level": level, "message": message})


def configure_log(model_name: str, shows_progress: bool = False) -> None:
    layout, is_json = f"{model_name.replace('%', '%%')}: %(message)s", os.environ.get(JSON_VARIABLE) == "true"
    level = logging.getLevelNamesMapping()[os.environ.get(LEVEL_VARIABLE, "INFO")]
    plain = logging.Formatter(f"%(asctime)s %(levelname)-5s {layout}", "%Y-%m-%d %H:%M:%S")
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter(layout) if is_json else plain)
    handler.setLevel(level)
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.addLevelName(logging.WARNING, "WARN")
    logging.getLogger("headrace").setLevel(level)
    for name in ("transformers", "huggingface_hub", "DeepSpeed"):
        logging.getLogger(name).__class__ = _PropagatingLogger
    for name in ("httpx", "httpx2"):  # At INFO they log each request to the Hub.
        logging.getLogger(name).setLevel(logging.WARNING)
    if is_json or not (shows_progress or sys.stderr.isatty()):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
