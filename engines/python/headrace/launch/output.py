"""Prints the commands' warnings and errors."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from headrace.contracts.errors import HeadraceError
from headrace.contracts.extras import describe, missing_extra
from headrace.contracts.settings import Settings
from headrace.worker.logs import JSON_VARIABLE, LEVEL_VARIABLE, json_line


def choose_log(server: Settings) -> None:
    os.environ |= {LEVEL_VARIABLE: server["logger_level"].upper(), JSON_VARIABLE: str(server["json_output"]).lower()}


def warn(message: str) -> None:
    if os.environ.get(LEVEL_VARIABLE) != "ERROR":
        print(_line("WARN", f"Warning: {message}"), file=sys.stderr)


@contextmanager
def exiting_on_error() -> Iterator[None]:
    try:
        yield
    except HeadraceError as error:
        sys.exit(_line("ERROR", f"Error: {as_text(str(error))}"))
    except ImportError as error:
        if not missing_extra(error):
            raise
        sys.exit(_line("ERROR", f"Error: {describe(error)}"))


def as_text(text: str) -> str:
    """Replaces the control characters that a terminal would take as commands."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text.replace("\r", ""))


def _line(level: str, text: str) -> str:
    return json_line(level, text) if os.environ.get(JSON_VARIABLE) == "true" else text
