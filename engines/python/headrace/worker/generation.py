"""Serves generation requests: they are parsed on side threads, and stepped on one."""

import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from queue import SimpleQueue
from typing import NoReturn

from headrace.contracts.errors import GenerationError, HeadraceError
from headrace.contracts.events import RequestFailed
from headrace.contracts.settings import Settings
from headrace.dialects.call import Call
from headrace.dialects.routing import dialect_of
from headrace.text.generator import Generator
from headrace.worker.channel import Channel, start_vital_thread
from headrace.worker.frames import Cancel, FromWorker, Heartbeat, Ready, Submit
from headrace.worker.job import Job, refusal
from headrace.worker.reply import Reply

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 0.25
_NUM_PARSERS = 4  # Several, so that a short prompt need not wait while a long one is tokenised.


class GenerationService:
    """Its queues hold no more than the capacity that it announces, because the frontend sends no more."""

    def __init__(self, channel: Channel, generator: Generator, model_name: str, settings: Settings) -> None:
        self._channel = channel
        self._generator = generator
        self._model_name = model_name
        self._settings = settings
        self._parsers = ThreadPoolExecutor(_NUM_PARSERS, thread_name_prefix="parser")
        self._parsing: dict[int, Future[None]] = {}
        self._inbox: SimpleQueue[Job | Cancel] = SimpleQueue()
        self._jobs: dict[int, Job] = {}

    def accept(self, frame: Submit | Cancel) -> None:
        """Called by the thread that reads the socket."""
        if isinstance(frame, Submit):
            self._parsing[frame.request_id] = parsed = self._parsers.submit(self._parse, frame)
            parsed.add_done_callback(lambda _: self._parsing.pop(frame.request_id))
        elif pending := self._parsing.get(frame.request_id):
            pending.add_done_callback(lambda _: self._inbox.put(frame))  # It must not overtake its job.
        else:
            self._inbox.put(frame)

    def run(self) -> NoReturn:
        capabilities = self._generator.runner.capabilities
        self._channel.send([Ready(capabilities.max_sequences, capabilities.max_model_len)])
        start_vital_thread("heartbeat", self._beat)
        while True:
            while not self._jobs or not self._inbox.empty():
                self._take(self._inbox.get())
            self._channel.send(self._step())

    def _parse(self, submit: Submit) -> None:
        call = Call(
            submit.route, submit.query, submit.headers, submit.body, self._model_name, submit.answer_id, submit.created
        )
        dialect = dialect_of(call)
        try:
            answer = dialect.parse(call, self._settings)
            self._inbox.put(
                Job(dialect, answer, self._generator.prepare(answer.request, submit.request_id, submit.seed))
            )
        except Exception as error:
            reply = Reply(submit.request_id)
            self._channel.send(refusal(reply, dialect, _reportable(error)) + reply.end())

    def _take(self, message: Job | Cancel) -> None:
        if isinstance(message, Job):
            self._jobs[message.transcript.request.id] = message
            self._generator.start(message.transcript)
        elif message.request_id in self._jobs:
            self._channel.send(self._retire(message.request_id).end())

    def _step(self) -> list[FromWorker]:
        frames: list[FromWorker] = []
        for request_id, change in self._generator.step():
            if isinstance(change, RequestFailed):
                frames += self._retire(request_id).fail(GenerationError(change.message))
                continue
            job = self._jobs[request_id]
            try:
                frames += job.advance(change)
            except Exception as error:
                frames += self._retire(request_id).fail(_reportable(error))
                continue
            if job.transcript.is_finished:
                self._retire(request_id)
        return frames

    def _retire(self, request_id: int) -> Job:
        self._generator.retire(request_id)
        return self._jobs.pop(request_id)

    def _beat(self) -> NoReturn:
        while True:
            self._channel.send([Heartbeat(**asdict(self._generator.engine.load()))])
            time.sleep(_HEARTBEAT_SECONDS)


def _reportable(error: Exception) -> HeadraceError:
    if isinstance(error, HeadraceError):
        return error
    log.error("A request failed", exc_info=error)
    return GenerationError(f"The request failed in the worker: {type(error).__name__}.")
