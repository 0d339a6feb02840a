"""Serves a handler one dynamic batch at a time, on the main thread."""

from collections.abc import Callable, Iterable
from queue import SimpleQueue
from typing import NoReturn

from headrace.worker.protocol.channel import Channel
from headrace.worker.protocol.frames import Cancel, FromWorker, Ready, Submit, Work

Answerer = Callable[[list[Submit], set[int]], Iterable[list[FromWorker]]]
"""Gives a batch's frames as they are made. The set gains the ids of requests whose clients leave meanwhile."""


class BatchService:
    def __init__(self, answer: Answerer, batch_size: int) -> None:
        self._answer = answer
        self._batch_size = batch_size
        self._inbox: SimpleQueue[tuple[list[Submit], set[int]]] = SimpleQueue()
        self._cancelled: dict[int, set[int]] = {}  # Its batch's set, for each request that has not ended.

    def accept(self, frame: Work) -> None:
        if isinstance(frame, Cancel):
            self._cancelled.get(frame.request_id, set()).add(frame.request_id)
        else:
            cancelled: set[int] = set()
            self._cancelled |= {each.request_id: cancelled for each in frame.submits}
            self._inbox.put((frame.submits, cancelled))

    def run(self, channel: Channel) -> NoReturn:
        channel.send([Ready(self._batch_size, None, self._batch_size, is_serial=True)])
        while True:
            submits, cancelled = self._inbox.get()
            for frames in self._answer(submits, cancelled):
                channel.send(frames)
            for each in submits:
                del self._cancelled[each.request_id]
