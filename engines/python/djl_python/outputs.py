"""What a handler returns."""

import datetime
import io
import json
import struct
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import numpy as np

from djl_python.pair_list import PairList
from headrace.dialects.djl.ndlist import write_ndlist


def _outputs_line(item: Any) -> bytes:
    return json.dumps({"outputs": item}, default=_plain).encode() + b"\n"


class Output:
    def __init__(self, code: int = 200, message: str = "OK") -> None:
        self.code = code
        self.message = message
        self.properties: dict[str, str] = {}
        self.content = PairList()
        self.stream_content: Any = None
        self.stream_output_formatter: Callable[[Any], Any] | None = None
        self._finalize: Callable[[], Any] | None = None
        self._batch_codes: dict[int, int] = {}  # Each request's own status, in the built-in service's batches.
        self._head: Any = None  # The built-in service's latest Head frame, until it is passed on.

    def __str__(self) -> str:
        return f"code: {self.code}, properties: {self.properties}, content: {self.content.keys}"

    def set_code(self, code: int) -> Self:
        self.code = code
        return self

    def set_message(self, message: str) -> Self:
        self.message = message
        return self

    def add_property(self, key: str, val: Any) -> Self:
        self.properties[key] = str(val)
        return self

    def get_property(self, key: str) -> str | None:
        return self.properties.get(key)

    def get_properties(self) -> dict[str, str]:
        return self.properties

    def add(self, value: Any, key: str | None = None, batch_index: int | None = None) -> Self:
        self.content.add(key if batch_index is None else f"batch_{batch_index}.{key or 'data'}", as_bytes(value))
        return self

    def add_as_json(self, val: Any, key: str | None = None, batch_index: int | None = None) -> Self:
        return self.add(_as_json(val), key, batch_index)

    def add_as_numpy(self, np_list: Any, key: str | None = None, batch_index: int | None = None) -> Self:
        return self.add(write_ndlist(as_arrays(np_list)), key, batch_index)

    def add_as_npz(self, np_list: Any, key: str | None = None, batch_index: int | None = None) -> Self:
        archive = io.BytesIO()
        np.savez(archive, *as_arrays(np_list))
        return self.add(archive.getvalue(), key, batch_index)

    def error(self, error: Any, code: int = 424, message: str = "invoke handler failure") -> Self:
        self.content, self.stream_content = PairList(), None
        self.set_code(code).set_message(message).add_property("content-type", "application/json")
        return self.add_as_json(
            {"code": code, "message": message, "error": error if isinstance(error, dict) else str(error)}
        )

    def add_stream_content(
        self, stream_content: Iterable[Any], output_formatter: Callable[[Any], Any] | None = _outputs_line
    ) -> Self:
        self.stream_content, self.stream_output_formatter = stream_content, output_formatter
        return self

    def finalize(self, finalize_function: Callable[..., Any], *args: Any) -> Self:
        self._finalize = lambda: finalize_function(*args)
        return self

    def execute_finalize(self) -> Any:
        return self._finalize and self._finalize()

    @staticmethod
    def binary_encode(data: Mapping[str, Any]) -> bytearray:
        texts = [str(part).encode() for pair in data.items() for part in pair]
        return bytearray(struct.pack(">h", len(data)) + b"".join(struct.pack(">i", len(text)) + text for text in texts))


def read_envelope(data: bytes | bytearray) -> dict[str, str] | None:
    """The opposite of `Output.binary_encode`. None for anything else."""
    stream = io.BytesIO(data)
    count = int.from_bytes(stream.read(2), "big")
    texts = [
        stream.read(int.from_bytes(stream.read(4), "big")).decode(errors="replace") for _ in range(2 * min(count, 16))
    ]
    fields = dict(zip(texts[::2], texts[1::2], strict=True))
    return fields if fields and Output.binary_encode(fields) == data else None


def as_bytes(value: Any) -> bytearray:
    if isinstance(value, str):
        return bytearray(value, "utf-8")
    return bytearray(value if isinstance(value, bytes | bytearray | memoryview) else _as_json(value))


def as_arrays(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _as_json(value: Any) -> bytes:
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, indent=2, separators=(",", ":"), default=_plain)
    return text.encode(errors="backslashreplace")


def _plain(value: Any) -> Any:
    if isinstance(value, datetime.date):
        return str(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")
