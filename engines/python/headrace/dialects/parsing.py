"""Reads a body into typed fields, with errors that name the field."""

import csv
import io
import json
import re
from array import array
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any, TypeVar

import msgspec

from headrace.contracts.errors import InvalidRequestError

T = TypeVar("T")

MAX_NESTING = 256

_QUOTED_CHARACTERS = 80
_NO_BRACKET = re.compile(rb'(?s)(?:[^\[\]{}"]++|"(?:[^"\\]++|\\.?)*+"?)++')
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


def media_type(content_type: str | None) -> str:
    return (content_type or "").partition(";")[0].strip().lower()


def looks_like_json(body: bytes) -> bool:
    """Clients often send it under their default content type."""
    return body[:64].lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"[{", b'["'))


def read_text(body: bytes) -> str:
    try:
        return body.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidRequestError(f"The body is not UTF-8 text: {error}") from error


def read_csv_inputs(body: bytes, needs_header: bool = True) -> list[Any]:
    """The `inputs` column, or each row as an object, or with no header as numbers."""
    try:
        rows = [row for row in csv.reader(io.StringIO(read_text(body), newline="")) if row]
        names = [name.strip().lower() for name in (rows[0] if rows else ())]
        if not {"inputs", "question", "context"} & {*names}:
            if needs_header:
                raise ValueError("its first row must name a column `inputs`, or `question` and `context`")
            return [[float(cell) for cell in row] for row in rows]
        if any(len(row) != len(names) for row in rows):
            raise ValueError("its rows differ in length; put quotes around a text that has a comma")
    except (ValueError, csv.Error) as error:
        raise InvalidRequestError(f"The CSV cannot be read: {error}.") from error
    records = [dict(zip(names, row, strict=True)) for row in rows[1:]]
    return [each["inputs"] for each in records] if "inputs" in names else records


def read_json(body: bytes) -> Any:
    if body.count(b"[") + body.count(b"{") > MAX_NESTING:
        steps = _NO_BRACKET.sub(b"", body).translate(_STEPS)
        if any(depth > MAX_NESTING for depth in accumulate(array("b", steps))):
            raise InvalidRequestError(f"The JSON is nested more than {MAX_NESTING} deep.")
    try:
        # The standard parser reads NaN and Infinity, so that they can be refused under their field's name.
        value = json.loads(body)
        msgspec.json.encode(value)  # Fails on half a surrogate pair, which is no text.
    except (ValueError, RecursionError, OverflowError) as error:
        raise InvalidRequestError(f"The body is not valid JSON: {error}") from error
    return value


def read_object(body: bytes) -> dict[str, Any]:
    if not isinstance(value := read_json(body), dict):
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
    """For another dialect's way of saying something, which the client surely wants to count."""
    for name in names:
        if fields.get(name) not in (None, {}):
            raise InvalidRequestError(f"`{name}` has no effect here: {advice}.", name)


def quote(value: Any) -> str:
    text = json.dumps(value, default=repr)
    return text if len(text) <= _QUOTED_CHARACTERS else text[:_QUOTED_CHARACTERS] + "..."
