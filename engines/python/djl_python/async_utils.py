"""The answers of an async handler."""

import json
from collections.abc import Mapping
from typing import Any

from djl_python.outputs import Output


def create_non_stream_output(
    data: Any, properties: Mapping[str, Any] | None = None, error: str | None = None, code: int | None = None
) -> Output:
    output = _enveloped(data, True, error, code).add_property("Content-Type", "application/json")
    for name, value in (properties or {}).items():
        output.add_property(name, value)
    return output


def create_stream_chunk_output(
    data: Any, last_chunk: bool, error: str | None = None, code: int | None = None
) -> Output:
    return _enveloped(data, last_chunk, error, code).add_property("Content-Type", "application/jsonlines")


def _enveloped(data: Any, is_last: bool, error: str | None, code: int | None) -> Output:
    text = data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
    fields = {"data": text and text + "\n", "last": is_last, "error": error, "code": code}
    return Output().add(Output.binary_encode({name: value for name, value in fields.items() if value is not None}))
