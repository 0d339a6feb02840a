"""Turns generation requests into frames, a step at a time."""

from collections.abc import Iterable

from headrace.contracts.errors import GenerationError
from headrace.contracts.events import RequestFailed
from headrace.contracts.settings import Settings
from headrace.dialects.routing import dialect_of
from headrace.text.generator import Generator
from headrace.worker.formatting import Formatter
from headrace.worker.frames import FromWorker, Submit
from headrace.worker.job import Job, refusal, reportable
from headrace.worker.reply import Reply

Parsed = Job | list[FromWorker]
"""A request that can run, or the frames that refuse it."""


class Jobs:
    """`parse` may be called from any thread, the rest from one."""

    def __init__(self, generator: Generator, model_name: str, settings: Settings, formatter: Formatter) -> None:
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
        call = submit.call(self._model_name)
        try:
            formatting = self._formatter(call, self.tokenizer)
            call = formatting.call
            dialect = dialect_of(call)
            answer = formatting.answer(dialect.parse(call, self._settings))
            return Job(dialect, answer, self.generator.prepare(answer.request, submit.request_id, submit.seed))
        except Exception as error:
            reply = Reply(submit.request_id)
            return refusal(reply, dialect_of(call), reportable(error)) + reply.end()

    def start(self, requests: Iterable[Parsed]) -> list[FromWorker]:
        frames: list[FromWorker] = []
        for each in requests:
            if isinstance(each, Job):
                self._jobs[each.transcript.request.id] = each
                self.generator.start(each.transcript)
            else:
                frames += each
        return frames

    def cancel(self, request_id: int) -> list[FromWorker]:
        return self._retire(request_id).end() if request_id in self._jobs else []

    def step(self) -> list[FromWorker]:
        frames: list[FromWorker] = []
        for request_id, change in self.generator.step():
            if isinstance(change, RequestFailed):
                frames += self._retire(request_id).fail(GenerationError(change.message))
                continue
            job = self._jobs[request_id]
            try:
                frames += job.advance(change)
            except Exception as error:
                frames += self._retire(request_id).fail(reportable(error))
                continue
            if job.transcript.is_finished:
                self._retire(request_id)
        return frames

    def _retire(self, request_id: int) -> Job:
        self.generator.retire(request_id)
        return self._jobs.pop(request_id)
