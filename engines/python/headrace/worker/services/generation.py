"""Serves generation requests: side threads parse them, and the main thread steps the engine."""

import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from queue import SimpleQueue
from typing import NoReturn

import msgspec

from headrace.contracts.turns import Cancelled, Turns
from headrace.dialects.body_limits import most_unzipped_bytes
from headrace.worker.protocol.channel import Channel, start_vital_thread, vital
from headrace.worker.protocol.frames import (
    HEARTBEAT_SECONDS,
    Cancel,
    ChangeAdapter,
    FromWorker,
    Heartbeat,
    LimitCache,
    Ready,
    Submit,
    Work,
)
from headrace.worker.protocol.reply import Reply
from headrace.worker.services.jobs import Jobs, Parsed

_SMALL_BODY_BYTES = 32 << 10
_SWITCH_SECONDS = 0.0005  # The step takes the GIL back after each kernel, and waits this long if a parser has it.


class GenerationService:
    """The queues are bounded by the capacity announced in Ready, because the frontend sends no more than that."""

    def __init__(self, jobs: Jobs, batch_size: int) -> None:
        self._jobs = jobs
        self._batch_size = batch_size
        # A thread for each request and one for adapter changes, so that nothing waits behind a slow grammar.
        self._side_threads = ThreadPoolExecutor(jobs.capabilities.max_sequences + 1, "parser")
        self._turns = Turns()  # Large bodies take turns, so that the step competes with only one thread for the GIL.
        self._parsing: dict[int, Future[None]] = {}
        self._cancelled: set[int] = set()  # The ids of requests that were cancelled while being parsed.
        self._inbox: SimpleQueue[list[Parsed] | Cancel | LimitCache] = SimpleQueue()

    def accept(self, frame: Work | LimitCache) -> None:
        if isinstance(frame, LimitCache):
            self._inbox.put(frame)
        elif isinstance(frame, ChangeAdapter):
            self._side_threads.submit(self._send_result, lambda: [self._jobs.change_adapter(frame)])
        elif not isinstance(frame, Cancel):
            request_ids = [submit.request_id for submit in frame.submits]
            parsed = self._side_threads.submit(self._parse_all, frame.submits)
            self._parsing |= dict.fromkeys(request_ids, parsed)
            parsed.add_done_callback(lambda _: [self._parsing.pop(request_id) for request_id in request_ids])
        elif pending := self._parsing.get(frame.request_id):
            self._cancelled.add(frame.request_id)
            pending.add_done_callback(lambda _: self._cancelled.discard(frame.request_id))
            pending.add_done_callback(lambda _: self._inbox.put(frame))  # The Cancel must not overtake its job.
        else:
            self._inbox.put(frame)

    def run(self, channel: Channel) -> NoReturn:
        sys.setswitchinterval(_SWITCH_SECONDS)
        capabilities, jobs = self._jobs.capabilities, self._jobs
        # In an encoder-decoder model only sequences that start together share a forward pass, so batch them first.
        gathers = self._batch_size > 1 and bool(capabilities.decoder_prompt)
        capacity, batch_size = (self._batch_size,) * 2 if gathers else (capabilities.max_sequences, 1)
        repeats = bool(jobs.model_identity)
        ready = Ready(capacity, capabilities.max_model_len, batch_size, gathers, repeats, beats=True)
        channel.send([msgspec.structs.replace(ready, cache_bytes=jobs.load().cache_bytes)])
        start_vital_thread("heartbeat", lambda: self._beat(channel))
        while True:
            while jobs.is_idle or not self._inbox.empty():
                message = self._inbox.get()
                if isinstance(message, LimitCache):
                    jobs.limit_cache(message.num_bytes)
                elif isinstance(message, Cancel):
                    channel.send(jobs.cancel(message.request_id))
                else:
                    channel.send(jobs.start(message))
            channel.send(jobs.step(lambda finish: self._side_threads.submit(self._send_result, finish)))

    @vital("parser")
    def _parse_all(self, submits: list[Submit]) -> None:
        self._inbox.put([self._parse(submit) for submit in submits])

    def _parse(self, submit: Submit) -> Parsed:
        num_bytes = most_unzipped_bytes(submit.body) + len(submit.progress) + len(submit.history)
        turns = (
            self._turns if num_bytes > _SMALL_BODY_BYTES else Turns()
        )  # Then it waits for none, but can be cancelled.
        try:
            with turns.taking(lambda: submit.request_id in self._cancelled, num_bytes):
                return self._jobs.parse(submit)
        except Cancelled:
            return Reply(submit.request_id).end()

    @vital("writer")
    def _send_result(self, make_frames: Callable[[], list[FromWorker]]) -> None:
        self._inbox.put([make_frames()])

    def _beat(self, channel: Channel) -> NoReturn:
        while True:
            channel.send([Heartbeat(**asdict(self._jobs.load()))])
            time.sleep(HEARTBEAT_SECONDS)
