"""Turns generation requests into frames, a step at a time."""

import logging
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.events import RequestFailed
from headrace.contracts.settings import Settings
from headrace.contracts.stopwatch import Phase
from headrace.contracts.tasks import GENERATION, wrong_route
from headrace.dialects.body_limits import FOR_IMAGES
from headrace.dialects.call import Framing, HttpCall
from headrace.dialects.djl.sessions import answer_session_request
from headrace.dialects.routing import adapters_of, dialect_of
from headrace.dialects.tokenizing import TokenCounter
from headrace.engine.engine import EngineLoad
from headrace.storage.sessions import Sessions
from headrace.text.generator import Generator
from headrace.text.images import PromptImages
from headrace.worker.protocol.frames import AdapterChanged, ChangeAdapter, FromWorker, Submit
from headrace.worker.protocol.replay_log import opening
from headrace.worker.protocol.reply import Reply
from headrace.worker.services.adapters import change_adapter
from headrace.worker.services.formatting import Formatter, unformatted
from headrace.worker.services.job import Job, refusal, reportable

log = logging.getLogger(__name__)

Parsed = Job | list[FromWorker]
"""A request that can run, or the frames that answer it at once."""
Offload = Callable[[Callable[[], list[FromWorker]]], object]
"""Makes and sends the last frames of a request on another thread."""

_MANY_TOKENS = 4096


class Jobs:
    """The Generator holds the live jobs. `parse`, `load` and `change_adapter` are for any thread, the rest for one."""

    def __init__(
        self,
        generator: Generator,
        model_name: str,
        settings: Settings,
        formatter: Formatter,
        model_identity: bytes = b"",
    ) -> None:
        """With a `model_identity`, jobs keep a replay log, from which another worker can resume them."""
        self.model_identity = model_identity
        self._generator = generator
        self._runner = generator.runner
        self.capabilities = self._runner.capabilities
        self.tokenizer = getattr(self._runner.tokenizer, "pretrained", None)
        self._model_name = model_name
        self._settings = settings
        self._formatter = formatter
        self._adapters_formatters: dict[str, Formatter] = {}
        self._sessions = Sessions(settings) if settings["option.enable_stateful_sessions"] else None
        self._logged_cache_bytes = generator.engine.limit_cache(sys.maxsize)

    @property
    def is_idle(self) -> bool:
        return self._generator.is_idle

    def load(self) -> EngineLoad:
        return self._generator.load()

    def limit_cache(self, num_bytes: int) -> None:
        most_bytes = self._generator.engine.limit_cache(num_bytes)
        if abs(most_bytes - self._logged_cache_bytes) > self._logged_cache_bytes / 8:
            log.info("Beside the other models, the KV cache takes up to %d MiB", most_bytes >> 20)
            self._logged_cache_bytes = most_bytes

    def change_adapter(self, change: ChangeAdapter) -> AdapterChanged:
        return change_adapter(change, self._generator, self._adapters_formatters, self._formatter, self._settings)

    def parse(self, submit: Submit) -> Parsed:
        call, reply = submit.call(self._model_name), Reply(submit.request_id)
        call = replace(call, limits=FOR_IMAGES) if self._generator.vision else call
        try:
            if session := answer_session_request(call, self._sessions):
                return (
                    reply.whole(200, Framing.JSON.headers | session.headers, Framing.JSON.frame(session.body))
                    + reply.end()
                )
            formatter, its_adapters = self._formatter_for(call)
            formatting = formatter(call, self.tokenizer)
            call = formatting.call
            dialect = dialect_of(call, self._settings)
            if dialect.look_up:
                body = Framing.JSON.frame(dialect.look_up(call, self._counter(submit)))
                return reply.whole(200, Framing.JSON.headers, body) + reply.end()
            if not dialect.parse:
                raise wrong_route(call.model_name, GENERATION)
            if len(adapters := its_adapters or adapters_of(call, self._generator.adapters)) == 1 and adapters[0]:
                call = replace(call, model_name=adapters[0])
            answer = formatting.answer(dialect.parse(call, self._settings))
            transcript = self._generator.prepare(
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
        for request in requests:
            if isinstance(request, Job):
                self._generator.start(request.transcript, request.stopwatch, handle=request)
                frames += request.open()
            else:
                frames += request
        return frames

    def cancel(self, request_id: int) -> list[FromWorker]:
        job: Job | None = self._generator.retire(request_id)
        return job.end() if job else []

    def step(self, offload: Offload | None = None) -> list[FromWorker]:
        frames: list[FromWorker] = []
        job: Job
        for job, change in self._generator.step():
            if isinstance(change, RequestFailed):
                frames += job.fail(change.error)
            elif not job.transcript.is_finished:
                try:
                    frames += job.advance(change)
                except Exception as error:
                    self._generator.retire(job.transcript.request.id)
                    frames += job.fail(reportable(error))
            elif offload and self._is_slow_to_end(job):
                offload(partial(job.finish, change))
            else:
                frames += job.finish(change)
        return frames

    def _formatter_for(self, call: HttpCall) -> tuple[Formatter, list[str]]:
        """An adapter's own, with that adapter's name, or else the model's."""
        with suppress(InvalidRequestError):  # The model's input formatter may read the body in its own way.
            names = adapters_of(call, self._generator.adapters) if self._adapters_formatters else []
            if len({*names}) == 1 and (formatter := self._adapters_formatters.get(names[0])):
                return formatter, names
        return self._formatter, []

    def _counter(self, submit: Submit) -> TokenCounter:
        tokenizer = self._runner.tokenizer
        images = PromptImages(self._generator.vision, tokenizer, "messages", repr((submit.key_name, "")))
        return TokenCounter(tokenizer, self.capabilities.max_model_len, images.render)

    def _is_slow_to_end(self, job: Job) -> bool:
        """A user's output formatter may not expect a second thread."""
        is_plain = self._formatter is unformatted and not self._adapters_formatters
        return job.is_whole and is_plain and job.transcript.num_reported_tokens > _MANY_TOKENS
