"""Runs an async handler's requests together on one event loop."""

import asyncio
import inspect
import itertools
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import Any, NoReturn

from djl_python.hosting.adapters import answer_adapter_result, call_adapter_function
from djl_python.hosting.exchange import Exchange, Frames, body_of, envelope_of
from djl_python.hosting.handler import Handler, as_output, finalize
from djl_python.hosting.streams import relay
from djl_python.inputs import Input
from djl_python.outputs import Output, as_bytes
from headrace.worker.protocol.channel import Channel
from headrace.worker.protocol.frames import HEARTBEAT_SECONDS, Cancel, ChangeAdapter, Heartbeat, Ready, Work


class AsyncService:
    """The event loop sends the heartbeats, so `option.predict_timeout` catches only a handler that blocks the loop."""

    def __init__(self, handler: Handler, capacity: int) -> None:
        self._handler = handler
        self._capacity = capacity
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._loop = asyncio.new_event_loop()
        warm_up = _awaited(lambda: handler.call(handler.warm_up_input()), drains=True)
        handler.check_warm_up(self._loop.run_until_complete(warm_up))

    def accept(self, frame: Work) -> None:
        self._loop.call_soon_threadsafe(self._take, frame)

    def run(self, channel: Channel) -> NoReturn:
        self._channel = channel
        channel.send([Ready(self._capacity, None)])
        for number in itertools.count(1):
            self._loop.run_until_complete(asyncio.sleep(HEARTBEAT_SECONDS))
            channel.send([Heartbeat(number)])
        raise AssertionError

    def _take(self, frame: Work) -> None:
        if isinstance(frame, Cancel):
            if task := self._tasks.get(frame.request_id):
                task.cancel()
        elif isinstance(frame, ChangeAdapter):
            self._adapter_task = self._loop.create_task(self._change_adapter(frame))  # The loop's reference is weak.
        else:
            for submit in frame.submits:
                self._start(Exchange(submit, self._handler))

    async def _change_adapter(self, change: ChangeAdapter) -> None:
        try:
            result = await _awaited(lambda: call_adapter_function(self._handler, change), drains=True)
        except asyncio.CancelledError:
            result = Output().error("The adapter change was cancelled.")
        except Exception as error:
            result = error
        for frames in answer_adapter_result(result):
            self._channel.send(frames)

    def _start(self, exchange: Exchange) -> None:
        def retire(task: asyncio.Task[None]) -> None:  # Also for a task that was cancelled before it began.
            del self._tasks[exchange.request_id]
            if task.cancelled():
                self._channel.send(exchange.answer(Output().error("The request was cancelled.")))
            elif error := task.exception():
                self._channel.send(exchange.answer(as_output(error)))

        self._tasks[exchange.request_id] = self._loop.create_task(self._answer(exchange))
        self._tasks[exchange.request_id].add_done_callback(retire)

    async def _answer(self, exchange: Exchange) -> None:
        send = self._channel.send
        if not isinstance(inputs := exchange.read(), Input):
            send(inputs)
            return
        result = await _awaited(lambda: self._handler.call(inputs))
        if inspect.isasyncgen(result):
            output = await self._relay(exchange, result)
        elif fields := envelope_of(output := as_output(result)):
            send(exchange.unwrap(output, fields))
        elif output.stream_content is None:
            send(exchange.answer(output))
        else:
            for frames in relay(exchange, output, set()):
                send(frames)
                await asyncio.sleep(0)
        send(exchange.close(output))
        finalize(output)

    async def _relay(self, exchange: Exchange, outputs: Any) -> Output:
        """Returns the last Output."""
        output = Output()
        async with aclosing(outputs):
            async for result in outputs:
                output = as_output(result)
                self._channel.send(_part(exchange, output))
                if exchange.has_ended:
                    break
                await asyncio.sleep(0)  # In case the generator never waits.
        return output


async def _awaited(call: Callable[[], Any], drains: bool = False) -> Any:
    """Makes the call on the loop. With `drains`, an async generator runs to its end and gives its first item."""
    result = call()
    if drains and isinstance(result, AsyncIterator):
        return next(iter([item async for item in result]), None)
    return await result if inspect.isawaitable(result) else result


def _part(exchange: Exchange, output: Output) -> Frames:
    if fields := envelope_of(output):
        return exchange.unwrap(output, fields)
    return exchange.answer(output) if output.code >= 300 else exchange.write(output, bytes(as_bytes(body_of(output))))
