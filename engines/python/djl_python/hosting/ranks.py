"""Keeps a handler's ranks in step: each gets every call, and takes a stream's next item when rank 0 does."""

import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any

from djl_python.hosting.handler import Handler, as_output, finalize
from djl_python.hosting.streams import chunks_of
from djl_python.inputs import Input
from djl_python.outputs import Output
from djl_python.pair_list import PairList
from headrace.worker.frames import Advance, Invoke
from headrace.worker.ranks import FollowerService, Ranks

log = logging.getLogger("headrace.handler")


def leading(call: Callable[[Input], Any], ranks: Ranks) -> Callable[[Input], Any]:
    call_ids = itertools.count()

    def lead(inputs: Input) -> Any:
        call_id, content = next(call_ids), inputs.content
        ranks.tell(Invoke(call_id, inputs.function_name, inputs.properties, content.keys, content.values))
        result = call(inputs)
        if isinstance(result, Output) and result.stream_content is not None:
            result.stream_content = in_step(call_id, result.stream_content)
        else:
            ranks.tell(Advance(call_id, goes_on=False))
        return result

    def in_step(call_id: int, items: Any) -> Iterator[Any]:
        try:
            ranks.tell(Advance(call_id, goes_on=True))
            for item in items:
                yield item
                ranks.tell(Advance(call_id, goes_on=True))
        finally:
            ranks.tell(Advance(call_id, goes_on=False))
            getattr(items, "close", bool)()

    return lead


def following_service(handler: Handler) -> FollowerService:
    calls: dict[int, tuple[Output, Any]] = {}

    def obey(order: Invoke | Advance) -> None:
        if isinstance(order, Invoke):
            inputs = Input()
            inputs.function_name, inputs.properties = order.function_name, order.properties
            inputs.content = PairList(order.keys, order.values)
            output = as_output(handler.call(inputs))
            calls[order.call_id] = (
                output,
                chunks_of(Output().add_stream_content(output.stream_content or (), lambda _: "")),
            )
            return
        output, chunks = calls[order.call_id]
        try:
            next(chunks, None) if order.goes_on else chunks.close()
        except Exception:
            log.exception("The handler's stream failed")
        if not order.goes_on:
            finalize(calls.pop(order.call_id)[0])

    return FollowerService(obey)
