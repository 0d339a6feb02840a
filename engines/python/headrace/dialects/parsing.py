"""Reads a body into typed fields, with errors that name the field."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from headrace.contracts.errors import InvalidRequestError
from headrace.dialects.body_limits import FOR_TEXT, BodyLimits

T = TypeVar("T")

_QUOTED_CHARACTERS = 80
_HEADER_CHARACTERS = 1 << 16
_CHARSETS = re.compile("utf-16|utf-32|iso|cp|mac|koi8|euc|gb|big5|shift_jis")  # Python has other codecs too.


def media_type(content_type: str | None) -> str:
    return (content_type or "").partition(";")[0].strip().lower()


def looks_like_json(body: bytes) -> bool:
    """Clients often send JSON under their default content type."""
    return body[:64].lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"[{", b'["'))


def read_text(body: bytes, content_type: str | None = None) -> str:
    """In the content type's charset, or else UTF-8."""
    declared = re.search(r"""(?i);\s*charset\s*=\s*["']?([\w.:-]{1,40})""", content_type or "")
    charset = "UTF-8"
    with suppress(LookupError):  # Tools also declare such things as `binary`.
        if declared and not body.startswith(codecs.BOM_UTF8) and _CHARSETS.match(codecs.lookup(declared[1]).name):
            charset = declared[1]
    try:
        return body.decode(charset).removeprefix("\ufeff")
    except UnicodeError as error:
        advice = "If it has another encoding, name that as the content type's `charset`"
        raise InvalidRequestError(f"The body is not {charset} text: {error}. {advice}.") from error


def read_csv_rows(body: bytes, limits: BodyLimits, content_type: str | None = None) -> list[list[str]]:
    """The first row shows the separator. Empty rows are left out."""
    limits.check_size(body)
    text = read_text(body, content_type).lstrip("\r\n")
    if stated := re.match(r"sep=([,;\t])\r?\n", text):  # Excel's way.
        separator, text = stated[1], text[stated.end() :]
    else:
        first_row = re.split(r"[\r\n]", "".join(text[:_HEADER_CHARACTERS].split('"')[::2]), maxsplit=1)[0]
        separator = max(",;\t", key=first_row.count)
    limits.check_csv(text, separator)
    try:
        return [row for row in csv.reader(io.StringIO(text, newline=""), delimiter=separator) if "".join(row).strip()]
    except csv.Error as error:
        raise InvalidRequestError(f"The CSV cannot be read: {error}.") from error


def read_csv_inputs(body: bytes, limits: BodyLimits, content_type: str | None) -> list[Any]:
    """The `inputs` column, or else each row as an object."""
    header, *rows = read_csv_rows(body, limits, content_type) or [[]]
    names, problem = [name.strip().lower() for name in header], None
    if not {"inputs", "question", "context"} & {*names}:
        problem = "its first row must name a column `inputs`, or `question` and `context`"
    elif any(len(row) != len(names) for row in rows):
        problem = (
            "its rows differ in length; put quotes around a text that has a comma, or whatever separates the columns"
        )
    if problem:
        raise InvalidRequestError(f"The CSV cannot be read: {problem}.")
    if "inputs" in names:
        column = names.index("inputs")
        return [row[column] for row in rows]
    return [dict(zip(names, row, strict=True)) for row in rows]


def read_json(body: bytes, limits: BodyLimits = FOR_TEXT) -> Any:
    limits.check_json(body)
    try:
        # The standard parser reads NaN and Infinity, so that they can be refused under their field's name.
        value = json.loads(body)
        msgspec.json.encode(value)  # Fails on a lone surrogate, which is not valid text.
    except (ValueError, RecursionError, OverflowError) as error:
        raise InvalidRequestError(f"The body is not valid JSON: {error}") from error
    return value


def read_object(body: bytes, limits: BodyLimits = FOR_TEXT) -> dict[str, Any]:
    if not isinstance(value := read_json(body, limits), dict):
        raise InvalidRequestError("The body must be a JSON object.")
    return value


def read_fields(fields: Mapping[str, Any], kind: type[T], is_strict: bool = True) -> T:
    """Null means absent. Fields that `kind` does not have are ignored. Unless it `is_strict`, "2" and 2.0 are 2."""
    try:
        given = {name: value for name, value in fields.items() if value is not None}
        return msgspec.convert(given, kind, strict=is_strict)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at ")
        place = re.search(r"\$\.((\w+)[^`]*)", path)
        if not place:
            missing = re.search(r"`(\w+)`", problem)
            raise InvalidRequestError(f"{problem}.", missing[1] if missing else None) from error
        raise InvalidRequestError(f"`{place[1]}`: {problem}. It was {quote(fields[place[2]])}.", place[2]) from error


def refuse_unsupported(fields: Mapping[str, Any], neutral_values: Mapping[str, tuple[Any, ...]]) -> None:
    """A known parameter is honoured or refused, never dropped."""
    for name, neutral in neutral_values.items():
        if (value := fields.get(name)) is not None and value not in neutral:
            raise InvalidRequestError(f"`{name}` is not supported. It was {quote(value)}.", name)


def refuse_misplaced(fields: Mapping[str, Any], names: Iterable[str], advice: str) -> None:
    """Refuses fields that belong to another dialect, since the client surely expects them to take effect."""
    for name in names:
        if fields.get(name) not in (None, {}):
            raise InvalidRequestError(f"`{name}` has no effect here: {advice}.", name)


def quote(value: Any) -> str:
    text = json.dumps(value, default=repr)
    return text if len(text) <= _QUOTED_CHARACTERS else text[:_QUOTED_CHARACTERS] + "..."
