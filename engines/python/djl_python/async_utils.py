"""The answers of an async handler."""

import json
from collections.abc import AsyncIterable, AsyncIterator, Callable, Mapping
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


async def handle_streaming_response(
    response: AsyncIterable[Any],
    stream_output_formatter: Callable[..., Any],
    accumulate_chunks: bool = False,
    **kwargs: Any,
) -> AsyncIterator[Output]:
    """The formatter turns a chunk into `data, is_last`. With `accumulate_chunks` it takes and gives a `history` too."""
    extras: dict[str, Any] = {"history": []} if accumulate_chunks else {}
    async for chunk in response:
        data, is_last, *history = stream_output_formatter(chunk, **kwargs, **extras)
        extras = {"history": history[0]} if accumulate_chunks else {}
        yield create_stream_chunk_output(data, is_last)
        if is_last:
            return
