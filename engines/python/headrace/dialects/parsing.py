"""Reads a body into typed fields, with errors that name the field."""

import csv
import io
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import msgspec

from headrace.contracts.errors import InvalidRequestError
from headrace.dialects.body_limits import FOR_TEXT, BodyLimits

T = TypeVar("T")

_QUOTED_CHARACTERS = 80


def media_type(content_type: str | None) -> str:
    return (content_type or "").partition(";")[0].strip().lower()


def looks_like_json(body: bytes) -> bool:
    """Clients often send JSON under their default content type."""
    return body[:64].lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"[{", b'["'))


def read_text(body: bytes) -> str:
    try:
        return body.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidRequestError(f"The body is not UTF-8 text: {error}") from error


def read_csv_rows(body: bytes, limits: BodyLimits) -> list[list[str]]:
    limits.check_csv(body)
    try:
        return [row for row in csv.reader(io.StringIO(read_text(body), newline="")) if row]
    except csv.Error as error:
        raise InvalidRequestError(f"The CSV cannot be read: {error}.") from error


def read_csv_inputs(body: bytes, limits: BodyLimits = FOR_TEXT) -> list[Any]:
    """The `inputs` column, or else each row as an object."""
    header, *rows = read_csv_rows(body, limits) or [[]]
    names, problem = [name.strip().lower() for name in header], None
    if not {"inputs", "question", "context"} & {*names}:
        problem = "its first row must name a column `inputs`, or `question` and `context`"
    elif any(len(row) != len(names) for row in rows):
        problem = "its rows differ in length; put quotes around a text that has a comma"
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


def read_fields(fields: Mapping[str, Any], kind: type[T]) -> T:
    """Null means absent. Fields that `kind` does not have are ignored."""
    try:
        return msgspec.convert({name: value for name, value in fields.items() if value is not None}, kind)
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
