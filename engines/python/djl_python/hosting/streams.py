"""Drains an Output's stream."""

from collections.abc import Generator
from contextlib import closing

from djl_python.hosting.exchange import Exchange, Frames
from djl_python.hosting.handler import as_output
from djl_python.outputs import Output, as_bytes


def chunks_of(output: Output) -> Generator[bytearray]:
    """Closing this closes the handler's generator."""
    items, format_item = output.stream_content, output.stream_output_formatter
    try:
        for item in items:
            yield as_bytes(format_item(item) if format_item else item)
    finally:
        if hasattr(items, "close"):
            items.close()


def relay(exchange: Exchange, output: Output, cancelled: set[int]) -> Generator[Frames]:
    """Yields after each item. The last frames end the request."""
    try:
        with closing(chunks_of(output)) as chunks:
            for data in chunks:
                yield exchange.write(output, bytes(data))
                if exchange.request_id in cancelled:
                    break
    except Exception as error:
        yield exchange.answer(as_output(error))
    yield exchange.close(output)
