"""Serves generation requests: they are parsed on side threads, and stepped on one."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from queue import SimpleQueue
from typing import NoReturn

from headrace.worker.channel import Channel, start_vital_thread, vital
from headrace.worker.frames import HEARTBEAT_SECONDS, Cancel, Heartbeat, Ready, Submit, Work
from headrace.worker.jobs import Jobs, Parsed


class GenerationService:
    """Its queues hold no more than the capacity that it announces, because the frontend sends no more."""

    def __init__(self, jobs: Jobs, batch_size: int) -> None:
        self._jobs = jobs
        self._batch_size = batch_size
        # One for each request that it can hold, and for an adapter, so that none waits for another's slow grammar.
        self._parsers = ThreadPoolExecutor(jobs.generator.runner.capabilities.max_sequences + 1, "parser")
        self._parsing: dict[int, Future[None]] = {}
        self._inbox: SimpleQueue[list[Parsed] | Cancel] = SimpleQueue()

    def accept(self, frame: Work) -> None:
        if not isinstance(frame, Cancel):
            parsed = self._parsers.submit(self._parse, frame.submits)
            self._parsing |= {each.request_id: parsed for each in frame.submits}
            parsed.add_done_callback(lambda _: [self._parsing.pop(each.request_id) for each in frame.submits])
        elif pending := self._parsing.get(frame.request_id):
            pending.add_done_callback(lambda _: self._inbox.put(frame))  # It must not overtake its job.
        else:
            self._inbox.put(frame)

    def run(self, channel: Channel) -> NoReturn:
        capabilities, jobs = self._jobs.generator.runner.capabilities, self._jobs
        # Behind an encoder only the sequences that start together share a forward pass, so waiting for company pays.
        gathers = self._batch_size > 1 and bool(capabilities.decoder_prompt)
        capacity = self._batch_size if gathers else capabilities.max_sequences
        channel.send(
            [Ready(capacity, capabilities.max_model_len, gathers, repeats=bool(jobs.weights_mark), beats=True)]
        )
        start_vital_thread("heartbeat", lambda: self._beat(channel))
        while True:
            while jobs.is_idle or not self._inbox.empty():
                message = self._inbox.get()
                channel.send(jobs.cancel(message.request_id) if isinstance(message, Cancel) else jobs.start(message))
            channel.send(jobs.step())

    @vital("parser")
    def _parse(self, submits: list[Submit]) -> None:
        self._inbox.put([self._jobs.parse(each) for each in submits])

    def _beat(self, channel: Channel) -> NoReturn:
        while True:
            channel.send([Heartbeat(**asdict(self._jobs.generator.engine.load()))])
            time.sleep(HEARTBEAT_SECONDS)
