"""Reads a file in Java's properties syntax."""

import re
from pathlib import Path

import javaproperties

from headrace.contracts.errors import ConfigError
from headrace.contracts.settings import Setting


def read_properties(file: Path) -> list[Setting]:
    try:
        text = file.read_text(encoding="utf-8-sig", errors="surrogateescape")  # A comment may be in any encoding.
        pairs = javaproperties.loads(text, object_pairs_hook=list)
    except javaproperties.InvalidUEscapeError as error:
        raise ConfigError(f"{file}: \\u must be followed by four hex digits; write a backslash as \\\\") from error
    except OSError as error:
        raise ConfigError(f"{file}: cannot be read: {error.strerror}") from error
    if any(re.search("[\udc80-\udcff]", key + value) for key, value in pairs):
        raise ConfigError(f"{file}: the file is not UTF-8 text; save it as UTF-8")
    return [Setting(key, value, str(file)) for key, value in pairs]
