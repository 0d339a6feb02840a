"""Calls a synchronous handler once for each dynamic batch."""

from collections.abc import Iterator

from djl_python.hosting.exchange import Exchange, Frames
from djl_python.hosting.handler import Handler, as_output, finalize
from djl_python.hosting.streams import relay
from djl_python.inputs import BATCH_KEY, Input, join_batch
from djl_python.outputs import Output
from headrace.worker.protocol.frames import Submit


def answer_batch(handler: Handler, submits: list[Submit], cancelled: set[int]) -> Iterator[Frames]:
    by_function: dict[str | None, dict[Exchange, Input]] = {}
    for exchange in (Exchange(submit, handler) for submit in submits):
        if isinstance(read := exchange.read(), Input):
            by_function.setdefault(read.function_name, {})[exchange] = read
        else:
            yield read
    for requests in by_function.values():
        exchanges, items = list(requests), list(requests.values())
        output = as_output(handler.call(join_batch(items, handler.shared) if items[1:] else items[0]))
        if items[1:]:
            yield _answer_each(exchanges, output)
        elif output.stream_content is None:
            yield exchanges[0].answer(output)
        else:
            yield from relay(exchanges[0], output, cancelled)
        finalize(output)


def split_batch(output: Output, size: int) -> list[Output]:
    """One Output for each request. Raises ValueError unless there is exactly one entry for each."""
    if output.stream_content is not None:
        raise ValueError("A handler cannot stream to a dynamic batch. Set batch_size=1.")
    keys = [BATCH_KEY.fullmatch(str(key)) for key in output.content.keys]
    bodies = {int(key[1]): value for key, value in zip(keys, output.content.values, strict=True) if key}
    if len(keys) != size or bodies.keys() != set(range(size)):
        raise ValueError(f"Expected one entry for each of {size} requests, by batch_index, not {output.content.keys}.")
    parts = [
        Output(output._batch_codes.get(number, output.code), output.message).add(bodies[number])
        for number in range(size)
    ]
    for name, value in output.properties.items():
        own = BATCH_KEY.fullmatch(name)
        for part in parts[int(own[1]) : int(own[1]) + 1] if own else parts:
            part.properties[own[2] if own else name] = value
    return parts


def _answer_each(exchanges: list[Exchange], output: Output) -> Frames:
    try:
        parts = (
            [output] * len(exchanges)
            if int(output.code) >= 300 or output.code == 204
            else split_batch(output, len(exchanges))
        )
    except (ValueError, TypeError) as error:
        return [frame for exchange in exchanges for frame in exchange.refuse(400, "TranslateException", str(error))]
    return [frame for exchange, part in zip(exchanges, parts, strict=True) for frame in exchange.answer(part)]
