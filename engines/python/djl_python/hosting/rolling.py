"""Advances many requests of a synchronous handler in turn, as `option.rolling_batch` asks."""

import itertools
import time
from collections.abc import Iterator
from queue import SimpleQueue
from typing import NoReturn

from djl_python.hosting.adapters import change_adapter
from djl_python.hosting.exchange import Exchange, Frames, envelope_of
from djl_python.hosting.handler import Handler, as_output, finalize
from djl_python.hosting.plain import split_batch
from djl_python.hosting.streams import relay
from djl_python.inputs import Input, join_batch
from djl_python.outputs import Output
from djl_python.pair_list import PairList
from headrace.worker.protocol.channel import Channel
from headrace.worker.protocol.frames import HEARTBEAT_SECONDS, Cancel, ChangeAdapter, Heartbeat, Ready, Work


class RollingService:
    """Streams take turns. A handler that answers in envelopes is called for each step, with all its requests."""

    def __init__(self, handler: Handler, capacity: int) -> None:
        self._handler = handler
        self._capacity = capacity
        self._inbox: SimpleQueue[Work] = SimpleQueue()
        self._cancelled: set[int] = set()
        self._streams: dict[int, Iterator[Frames]] = {}
        self._stepped: dict[Exchange, Input] = {}  # Oldest first. DJL's protocol has no way to cancel these.
        self._speaks_envelopes = False

    def accept(self, frame: Work) -> None:
        self._inbox.put(frame)

    def run(self, channel: Channel) -> NoReturn:
        channel.send([Ready(self._capacity, None)])
        steps, last_beat = itertools.count(1), time.monotonic()
        while True:
            while not (self._streams or self._stepped) or not self._inbox.empty():
                for frames in self._take(self._inbox.get()):
                    channel.send(frames)
            channel.send(self._advance_streams() + self._step())
            if time.monotonic() > last_beat + HEARTBEAT_SECONDS:
                channel.send([Heartbeat(next(steps))])
                last_beat = time.monotonic()

    def _take(self, frame: Work) -> Iterator[Frames]:
        if isinstance(frame, Cancel):
            self._cancelled |= {frame.request_id} & self._streams.keys()
            return
        if isinstance(frame, ChangeAdapter):
            yield from change_adapter(self._handler, frame)
            return
        for submit in frame.submits:
            exchange = Exchange(submit, self._handler)
            if not isinstance(inputs := exchange.read(), Input):
                yield inputs
                continue
            inputs.content.add("seed", bytearray(str(submit.seed % 2**31), "ascii"))
            if self._speaks_envelopes:
                self._stepped[exchange] = inputs
                continue
            output = as_output(self._handler.call(inputs))
            if output.stream_content is not None:
                self._streams[submit.request_id] = self._relay(exchange, output)
            elif envelope_of(output):
                self._speaks_envelopes, self._stepped[exchange] = True, inputs
                yield self._pass_on(output)
            else:
                yield exchange.answer(output)
                finalize(output)

    def _relay(self, exchange: Exchange, output: Output) -> Iterator[Frames]:
        yield from relay(exchange, output, self._cancelled)
        finalize(output)

    def _advance_streams(self) -> Frames:
        frames: Frames = []
        for request_id, stream in list(self._streams.items()):
            if (more := next(stream, None)) is None:
                del self._streams[request_id]
                self._cancelled.discard(request_id)
            frames += more or []
        return frames

    def _step(self) -> Frames:
        if not self._stepped:
            return []
        return self._pass_on(as_output(self._handler.call(join_batch([*self._stepped.values()], self._handler.shared))))

    def _pass_on(self, output: Output) -> Frames:
        frames: Frames = []
        finalize(output)
        try:
            if output.code < 300:
                # The Output's entries match requests by position, whatever their keys.
                output.content.keys = [f"batch_{number}.data" for number in range(output.content.size())]
                for exchange, part in zip(self._stepped, split_batch(output, len(self._stepped)), strict=True):
                    fields = envelope_of(part) or {"error": "The handler's answer is no envelope."}
                    frames += exchange.unwrap(part, fields)
        except (ValueError, TypeError) as error:
            output = as_output(error)
        for exchange, inputs in list(self._stepped.items()):
            frames += exchange.answer(output) if output.code >= 300 else []
            inputs.content = PairList(["data"], [bytearray()])
            if exchange.has_ended:
                del self._stepped[exchange]
        return frames
