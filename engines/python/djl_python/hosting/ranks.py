"""Keeps a handler's ranks in lockstep: each rank gets every call, and takes a stream's next item when rank 0 does."""

import copy
import itertools
import logging
import os
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any

from djl_python.hosting.handler import Handler, as_output, finalize
from djl_python.hosting.streams import chunks_of
from djl_python.inputs import Input
from djl_python.outputs import Output
from djl_python.pair_list import PairList
from headrace.worker.protocol.frames import Advance, Invoke
from headrace.worker.tensor_parallel.ranks import FollowerService, Ranks

log = logging.getLogger("headrace.handler")

_GRACE_SECONDS = 10  # After one rank fails, the time that the others have to show that they are not blocked on it.


def leading(call: Callable[[Input], Any], ranks: Ranks) -> Callable[[Input], Any]:
    call_ids = itertools.count()

    def lead(inputs: Input) -> Output:
        call_id, content = next(call_ids), inputs.content
        ranks.tell(Invoke(call_id, inputs.function_name, inputs.properties, content.keys, content.values))
        result = call(inputs)
        if isinstance(result, Exception):
            check_followers(result)
        ranks.tell(Advance(call_id, "returned"))
        output = copy.copy(as_output(result))  # A handler may return the same Output every time.
        if output.stream_content is not None:
            output.stream_content = in_lockstep(call_id, output.stream_content)
        return output.finalize(end, call_id, output._finalize)

    def in_lockstep(call_id: int, items: Any) -> Iterator[Any]:
        try:
            ranks.tell(Advance(call_id, "next"))
            for item in items:
                yield item
                ranks.tell(Advance(call_id, "next"))
        except Exception as error:
            check_followers(error)
            raise
        finally:
            ranks.tell(Advance(call_id, "close"))
            if hasattr(items, "close"):
                items.close()

    def end(call_id: int, users_function: Callable[[], Any] | None) -> None:
        ranks.tell(Advance(call_id, "finalize"))
        if users_function:
            users_function()

    def check_followers(error: Exception) -> None:
        if not ranks.wait_for_followers(_GRACE_SECONDS):
            _give_up(error)

    return lead


def following_service(handler: Handler) -> FollowerService:
    calls: dict[int, tuple[Output, Generator[Any]]] = {}
    deadlines: list[threading.Timer] = []

    def execute(order: Invoke | Advance) -> None:
        while deadlines:
            deadlines.pop().cancel()
        if isinstance(error := invoke(order) if isinstance(order, Invoke) else advance(order), Exception):
            deadlines.append(threading.Timer(_GRACE_SECONDS, _give_up, [error]))
            deadlines[0].start()

    def invoke(order: Invoke) -> Any:
        inputs = Input()
        inputs.function_name, inputs.properties = order.function_name, order.properties
        inputs.content = PairList(order.keys, order.values)
        output = as_output(result := handler.call(inputs))
        calls[order.call_id] = output, chunks_of(Output().add_stream_content(output.stream_content or (), lambda _: ""))
        return result

    def advance(order: Advance) -> Exception | None:
        _, chunks = calls[order.call_id]
        try:
            if order.stage == "next":
                next(chunks, None)
            elif order.stage == "close":
                chunks.close()
            elif order.stage == "finalize":
                finalize(calls.pop(order.call_id)[0])
        except Exception as error:
            log.exception("The handler's stream failed")
            return error if order.stage == "next" else None
        return None

    return FollowerService(execute)


def _give_up(error: Exception) -> None:
    """Exits, because another rank is blocked in a collective, which would pair up with the next request's."""
    log.error("The handler failed in one rank alone, so all ranks stop", exc_info=error)
    os._exit(1)
