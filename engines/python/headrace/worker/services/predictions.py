"""Turns a dynamic batch of requests for a task into frames."""

import base64
import io
import logging
from typing import Any

import msgspec

from headrace.contracts.errors import (
    GenerationError,
    HeadraceError,
    InvalidRequestError,
    NoMemoryError,
    is_out_of_memory,
)
from headrace.contracts.stopwatch import Phase
from headrace.dialects.call import Framing, HttpCall
from headrace.dialects.routing import dialect_of
from headrace.tasks.batching import Encoded, Task, run_batch
from headrace.worker.protocol.frames import FromWorker, Submit
from headrace.worker.protocol.reply import Reply
from headrace.worker.services.formatting import Formatter, Formatting
from headrace.worker.services.job import refusal

log = logging.getLogger(__name__)


class Predictions:
    def __init__(self, task: Task, model_name: str, formatter: Formatter) -> None:
        self.task = task
        self.tokenizer = task.tokenizer
        self._model_name = model_name
        self._formatter = formatter

    def answer(self, submits: list[Submit]) -> list[FromWorker]:
        calls = {submit.request_id: submit.call(self._model_name) for submit in submits}
        replies = {request_id: Reply(request_id) for request_id in calls}
        formattings, works, frames = {}, {}, []
        for request_id, call in calls.items():
            try:
                formattings[request_id] = self._formatter(call, self.tokenizer)
                works[request_id] = self.task.read(formattings[request_id].call)
            except Exception as error:
                frames += _refuse(replies[request_id], call, error)
        for request_id in works:
            replies[request_id].stopwatch.enter(Phase.PREFILL)
        for request_id, outcome in run_batch(self.task, works).items():
            (reply := replies[request_id]).stopwatch.enter(Phase.POSTPROCESS)
            try:
                if isinstance(outcome, Exception):
                    raise outcome
                answer = outcome if isinstance(outcome, Encoded) else _as_json(outcome, formattings[request_id])
                frames += reply.whole(200, answer.headers, answer.body) + reply.end(works[request_id].num_tokens)
            except Exception as error:
                frames += _refuse(reply, calls[request_id], error)
        return frames


def _as_json(outcome: Any, formatting: Formatting) -> Encoded:
    value = formatting.value(msgspec.to_builtins(outcome, enc_hook=_plain))
    return Encoded(Framing.JSON.headers, value if isinstance(value, bytes) else Framing.JSON.frame(value))


def _refuse(reply: Reply, call: HttpCall, error: Exception) -> list[FromWorker]:
    """The libraries check their input as they go, and report it with any kind of exception."""
    if not isinstance(error, HeadraceError):
        log.debug("A request failed", exc_info=error)
        kind = InvalidRequestError if isinstance(error, ValueError | TypeError) else GenerationError
        error = (NoMemoryError if is_out_of_memory(error) else kind)(str(error) or type(error).__name__)
    return refusal(reply, dialect_of(call), error) + reply.end()


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    picture = io.BytesIO()  # Anything else that a pipeline returns is an image: a mask or a depth map.
    value.save(picture, "PNG")
    return base64.b64encode(picture.getvalue()).decode()
