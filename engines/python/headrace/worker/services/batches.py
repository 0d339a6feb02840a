"""Serves a handler one dynamic batch at a time, on the main thread."""

from collections.abc import Callable, Iterable, Iterator
from queue import SimpleQueue
from typing import NoReturn

from headrace.worker.protocol.channel import Channel
from headrace.worker.protocol.frames import Cancel, ChangeAdapter, FromWorker, Ready, Submit, Work

Answerer = Callable[[list[Submit], set[int]], Iterable[list[FromWorker]]]
"""Yields a batch's frames as they are made. The ids of requests that are cancelled meanwhile are added to the set."""
AdapterChanger = Callable[[ChangeAdapter], Iterator[list[FromWorker]]]
"""A generator function, so that the change is made by the thread that iterates."""


class BatchService:
    def __init__(self, answer: Answerer, change_adapter: AdapterChanger, batch_size: int) -> None:
        self._answer = answer
        self._change_adapter = change_adapter
        self._batch_size = batch_size
        self._inbox: SimpleQueue[Iterable[list[FromWorker]]] = SimpleQueue()  # Generators, which `run` drains.
        self._cancelled: dict[int, set[int]] = {}  # For each live request, its batch's set of cancelled ids.

    def accept(self, frame: Work) -> None:
        if isinstance(frame, Cancel):
            self._cancelled.get(frame.request_id, set()).add(frame.request_id)
        elif isinstance(frame, ChangeAdapter):
            self._inbox.put(self._change_adapter(frame))
        else:
            cancelled: set[int] = set()
            self._cancelled |= {submit.request_id: cancelled for submit in frame.submits}
            self._inbox.put(self._run_batch(frame.submits, cancelled))

    def run(self, channel: Channel) -> NoReturn:
        channel.send([Ready(self._batch_size, None, self._batch_size, is_serial=True)])
        while True:
            for frames in self._inbox.get():
                channel.send(frames)

    def _run_batch(self, submits: list[Submit], cancelled: set[int]) -> Iterator[list[FromWorker]]:
        yield from self._answer(submits, cancelled)
        for submit in submits:
            del self._cancelled[submit.request_id]
