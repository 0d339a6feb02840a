"""Serves embeddings and the other tasks, so that a long request holds up no other, and can be cancelled."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Thread
from typing import NoReturn

from headrace.contracts.turns import Cancelled, Turns
from headrace.worker.protocol.channel import Channel, start_vital_thread, vital
from headrace.worker.protocol.frames import Cancel, ChangeAdapter, Heartbeat, Ready, Submit, Work
from headrace.worker.protocol.reply import Reply
from headrace.worker.services.adapters import TAKES_NO_ADAPTERS
from headrace.worker.services.predictions import Predictions

_PATIENCE_SECONDS = 0.1


class TaskService:
    """Each dynamic batch has a thread, and they take turns. So the texts of all of them meet in an encoder's steps.

    OpenMP runs small operations at half speed while several threads have thread pools. So under such a library batches
    run on the main thread, in order. Only those behind a slow one get threads, which exit afterwards.
    """

    def __init__(self, predictions: Predictions, batch_size: int, capacity: int, repeats: bool) -> None:
        self._predictions = predictions
        self._ready = Ready(max(capacity, 2 * batch_size), None, batch_size, repeats=repeats)
        self._turns = Turns()
        self._threads = None if predictions.task.uses_own_threads else ThreadPoolExecutor(self._ready.capacity, "task")
        self._inbox: SimpleQueue[tuple[list[Submit], set[int]]] = SimpleQueue()
        self._wanted: dict[int, set[int]] = {}  # For each request, the ids in its batch that are not cancelled.
        self._num_begun = 0

    def accept(self, frame: Work) -> None:
        if isinstance(frame, Cancel):
            self._wanted.get(frame.request_id, set()).discard(frame.request_id)
        elif isinstance(frame, ChangeAdapter):
            self._channel.send([TAKES_NO_ADAPTERS])
        else:
            wanted = {submit.request_id for submit in frame.submits}
            self._wanted |= dict.fromkeys(wanted, wanted)
            if self._threads:
                self._threads.submit(self._answer, frame.submits, wanted)
            else:
                self._inbox.put((frame.submits, wanted))

    def run(self, channel: Channel) -> NoReturn:
        self._channel = channel
        channel.send([self._ready])
        start_vital_thread("watcher", self._watch)
        while True:
            batch = self._inbox.get()
            self._num_begun += 1
            self._answer(*batch)

    def _watch(self) -> NoReturn:
        """Each turn counts as progress, so only a single forward pass has to fit into `option.predict_timeout`."""
        last_beat = Heartbeat(0)
        while True:
            num_begun = self._num_begun
            time.sleep(_PATIENCE_SECONDS)
            with suppress(Empty):
                while self._num_begun == num_begun:
                    Thread(target=self._answer, args=self._inbox.get_nowait(), daemon=True).start()
            beat = Heartbeat(self._turns.num_taken, num_waiting=self._turns.num_waiting + self._inbox.qsize())
            self._channel.send([beat] if beat != last_beat else [])
            last_beat = beat

    @vital("task")
    def _answer(self, submits: list[Submit], wanted: set[int]) -> None:
        num_bytes = sum(len(submit.body) for submit in submits)
        try:
            with self._turns.taking(lambda: not wanted, num_bytes):
                frames = self._predictions.answer(submits)
        except Cancelled:
            frames = [frame for submit in submits for frame in Reply(submit.request_id).end()]
        for submit in submits:
            del self._wanted[submit.request_id]
        self._channel.send(frames)
