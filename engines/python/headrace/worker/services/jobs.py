"""Turns generation requests into frames, a step at a time."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from headrace.contracts.events import RequestFailed
from headrace.contracts.settings import Settings
from headrace.contracts.stopwatch import Phase
from headrace.dialects.call import Framing
from headrace.dialects.routing import adapters_of, dialect_of
from headrace.text.generator import Generator
from headrace.worker.protocol.frames import ADAPTER_CALLS, FromWorker, Submit
from headrace.worker.protocol.replay_log import opening
from headrace.worker.protocol.reply import Reply
from headrace.worker.services.adapters import change_adapters
from headrace.worker.services.formatting import Formatter, unformatted
from headrace.worker.services.job import Job, refusal, reportable

Parsed = Job | list[FromWorker]
"""A request that can run, or the frames that answer it at once."""
Offload = Callable[[Callable[[], list[FromWorker]]], object]
"""Makes and sends the last frames of a request on another thread."""

_MANY_TOKENS = 4096


class Jobs:
    """`parse` may be called from any thread, the rest from one."""

    def __init__(
        self,
        generator: Generator,
        model_name: str,
        settings: Settings,
        formatter: Formatter,
        model_identity: bytes = b"",
    ) -> None:
        """With a `model_identity`, another worker can take its requests up."""
        self.model_identity = model_identity
        self.generator = generator
        self.tokenizer = getattr(generator.runner.tokenizer, "pretrained", None)
        self._model_name = model_name
        self._settings = settings
        self._formatter = formatter
        self._jobs: dict[int, Job] = {}

    @property
    def is_idle(self) -> bool:
        return not self._jobs

    def parse(self, submit: Submit) -> Parsed:
        if submit.route in ADAPTER_CALLS:
            return change_adapters(submit, self.generator)
        call, reply = submit.call(self._model_name), Reply(submit.request_id)
        try:
            formatting = self._formatter(call, self.tokenizer)
            call = formatting.call
            dialect = dialect_of(call, self._settings)
            if dialect.look_up:
                body = Framing.JSON.frame(dialect.look_up(call, self.generator.runner))
                return reply.whole(200, Framing.JSON.headers, body) + reply.end()
            if len(adapters := adapters_of(call, self.generator.admission.adapters)) == 1 and adapters[0]:
                call = replace(call, model_name=adapters[0])
            answer = formatting.answer(dialect.parse(call, self._settings))
            transcript = self.generator.prepare(
                replace(answer.request, adapters=adapters, key_name=submit.key_name), submit.request_id, submit.seed
            )
            job = Job(dialect, answer, transcript, reply, submit.received_millis / 1000)
            over = self.model_identity and job.resume(opening(self.model_identity, transcript.request), submit.progress)
            reply.stopwatch.enter(Phase.QUEUE)
            return over or job
        except Exception as error:
            return refusal(reply, dialect_of(call, self._settings), reportable(error)) + reply.end()

    def start(self, requests: Iterable[Parsed]) -> list[FromWorker]:
        frames: list[FromWorker] = []
        for each in requests:
            if isinstance(each, Job):
                self._jobs[each.transcript.request.id] = each
                self.generator.start(each.transcript, each.stopwatch)
                frames += each.open()
            else:
                frames += each
        return frames

    def cancel(self, request_id: int) -> list[FromWorker]:
        return self._retire(request_id).end() if request_id in self._jobs else []

    def step(self, offload: Offload | None = None) -> list[FromWorker]:
        frames: list[FromWorker] = []
        for request_id, change in self.generator.step():
            if isinstance(change, RequestFailed):
                frames += self._retire(request_id).fail(change.error)
                continue
            job = self._jobs[request_id]
            if not job.transcript.is_finished:
                try:
                    frames += job.advance(change)
                except Exception as error:
                    frames += self._retire(request_id).fail(reportable(error))
            elif offload and self._is_slow_to_end(job):
                offload(partial(self._retire(request_id).finish, change))
            else:
                frames += self._retire(request_id).finish(change)
        return frames

    def _is_slow_to_end(self, job: Job) -> bool:
        """A user's output formatter may not expect a second thread."""
        return job.is_whole and self._formatter is unformatted and job.transcript.num_reported_tokens > _MANY_TOKENS

    def _retire(self, request_id: int) -> Job:
        self.generator.retire(request_id)
        return self._jobs.pop(request_id)
