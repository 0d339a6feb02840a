"""Reads a request, and writes an answer, by content type."""

import csv
import io
from collections.abc import Mapping
from typing import Any

import numpy as np

from djl_python.inputs import Input
from djl_python.outputs import Output
from headrace.dialects.body_limits import FOR_HANDLERS
from headrace.dialects.djl.payloads import read_payload
from headrace.dialects.parsing import media_type, read_csv_rows


def decode(inputs: Input, content_type: str | None, key: str | None = None, require_csv_headers: bool = True) -> Any:
    body = bytes(inputs.get_as_bytes(key) or b"")
    if media_type(content_type) == "text/csv" and not require_csv_headers:
        return _numbers(read_csv_rows(body, FOR_HANDLERS, content_type))
    return read_payload(body, content_type, FOR_HANDLERS)


def decode_csv(inputs: Input, require_headers: bool = True) -> Any:
    return decode(inputs, "text/csv", require_csv_headers=require_headers)


def encode(outputs: Output, prediction: Any, content_type: str | None, key: str | None = None) -> None:
    """`content_type` is usually the request's Accept. Whatever is neither CSV nor a tensor type gets JSON."""
    kind = media_type(content_type)
    if kind == "text/csv":
        outputs.add(encode_csv(prediction), key)
    elif kind == "tensor/npz":
        outputs.add_as_npz(prediction, key)
    elif kind.startswith("tensor/"):
        outputs.add_as_numpy(prediction, key)
        kind = "tensor/ndlist"
    else:
        outputs.add_as_json(prediction, key)
        kind = "application/json"
    outputs.add_property("Content-Type", kind)


def encode_csv(content: Any) -> str:
    """Objects get a row of names first."""
    rows = content.tolist() if hasattr(content, "tolist") else content
    rows = rows if isinstance(rows, list | tuple) else [rows]
    if rows and isinstance(rows[0], Mapping):
        rows = [list(rows[0]), *([row[name] for name in rows[0]] for row in rows)]
    text = io.StringIO()
    csv.writer(text).writerows(row if isinstance(row, list | tuple) else [row] for row in rows)
    return text.getvalue()


def _numbers(rows: list[list[str]]) -> Any:
    """Shaped as by `numpy.genfromtxt`, which DJL uses: a single row or column has one axis."""
    try:
        return np.array(rows, np.float64).squeeze()
    except ValueError as error:
        raise ValueError(f"A CSV with no header must have only numbers, and rows of one length: {error}") from error
