"""Reads a body by its content type, as DJL's pipelines do."""

import csv
import io
from typing import Any

import numpy as np

from headrace.dialects.ndlist import read_ndlist
from headrace.dialects.parsing import looks_like_json, read_json, read_text

FORM = "application/x-www-form-urlencoded"


def media_type(content_type: str | None) -> str:
    return (content_type or "").partition(";")[0].strip().lower()


def read_payload(body: bytes, content_type: str | None, needs_header: bool = True) -> Any:
    """Parsed JSON, or the body as the `inputs` of an object."""
    kind = media_type(content_type)
    if not kind and not body:
        return {"inputs": ""}
    if not kind or kind.startswith("application/json") or (kind == FORM and looks_like_json(body)):
        return read_json(body)
    if kind == "text/csv":
        return {"inputs": _read_csv_inputs(body, needs_header)}
    if kind.startswith("text/"):
        return {"inputs": [read_text(body)]}
    if kind.startswith("image/"):
        return {"inputs": read_image(body)}
    if kind in ("tensor/npz", "tensor/ndlist"):
        return {"inputs": read_ndlist(body)}
    if kind == "application/x-npy":
        return {"inputs": [np.load(io.BytesIO(body))]}
    return {"inputs": read_text(body) if kind == FORM else body}


def read_image(body: bytes) -> Any:
    from PIL import Image

    return Image.open(io.BytesIO(body))


def read_csv(body: bytes) -> list[dict[str, str]]:
    return list(csv.DictReader(io.StringIO(read_text(body), newline="")))


def _read_csv_inputs(body: bytes, needs_header: bool) -> list[Any]:
    rows = [row for row in csv.reader(io.StringIO(read_text(body), newline="")) if row]
    names = [name.strip().lower() for name in (rows[0] if rows else ())]
    if not {"inputs", "question", "context"} & {*names}:
        if needs_header:
            raise ValueError("The first row of the CSV must name a column `inputs`, or `question` and `context`.")
        return [[float(cell) for cell in row] for row in rows]
    records = [dict(zip(names, row, strict=True)) for row in rows[1:]]
    return [each["inputs"] for each in records] if "inputs" in names else records
