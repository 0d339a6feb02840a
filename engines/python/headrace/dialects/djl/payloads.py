"""Reads a body by its content type, as DJL's pipelines do."""

import io
from itertools import zip_longest
from typing import Any

import numpy as np

from headrace.dialects.body_limits import FOR_HANDLERS, BodyLimits, unzipped
from headrace.dialects.djl.ndlist import read_ndlist
from headrace.dialects.parsing import looks_like_json, media_type, read_csv_inputs, read_csv_rows, read_json, read_text

FORM = "application/x-www-form-urlencoded"


def read_payload(body: bytes, content_type: str | None, limits: BodyLimits) -> Any:
    """Parsed JSON, or the body as the `inputs` of an object."""
    kind = media_type(content_type)
    body = unzipped(body) if kind in ("", FORM) or kind.startswith(("application/json", "text/")) else body
    if not kind and not body:
        return {"inputs": ""}
    if not kind or kind.startswith("application/json") or (kind == FORM and looks_like_json(body)):
        return read_json(body, limits)
    if kind == "text/csv":
        return {"inputs": read_csv_inputs(body, limits, content_type)}
    if kind.startswith("text/"):
        return {"inputs": [read_text(body, content_type)]}
    if kind.startswith("image/"):
        return {"inputs": read_image(body)}
    if kind in ("tensor/npz", "tensor/ndlist"):
        return {"inputs": read_ndlist(body, max_unpacked_bytes=limits.max_unpacked_bytes(body))}
    if kind == "application/x-npy":
        return {"inputs": [np.load(io.BytesIO(body))]}
    return {"inputs": read_text(body) if kind == FORM else body}


def read_image(body: bytes) -> Any:
    from PIL import Image

    return Image.open(io.BytesIO(body))


def read_csv(body: bytes, content_type: str | None) -> list[dict[Any, Any]]:
    """As from `csv.DictReader`: a missing cell is None, and cells past the header are a list under None."""
    header, *rows = read_csv_rows(body, FOR_HANDLERS, content_type) or [[]]
    width = len(header)
    return [dict(zip_longest(header, row[:width])) | ({None: row[width:]} if row[width:] else {}) for row in rows]
