"""One generation request, from its parsed form to its last frame."""

import logging
import time

from headrace.contracts.errors import GenerationError, HeadraceError
from headrace.contracts.events import Event, RequestFailed
from headrace.dialects.call import Answer, Framing, Times
from headrace.dialects.routing import Dialect
from headrace.text.transcript import Choice, Transcript
from headrace.worker.frames import FromWorker
from headrace.worker.progress import read_events, record_of
from headrace.worker.reply import WORKER_LOST, Reply

log = logging.getLogger(__name__)


class Job:
    """The status waits for the first bytes, so that a failure before them gets its true one."""

    def __init__(self, dialect: Dialect, answer: Answer, transcript: Transcript, received: float, begun: float) -> None:
        """The frontend `received` it, and parsing had `begun`, at these Unix times."""
        self._parsed = time.time()
        self._queue_seconds, self._validation_seconds = max(0, begun - received), max(0, self._parsed - begun)
        self.transcript = transcript
        self.is_whole = answer.framing is Framing.JSON
        self._dialect = dialect
        self._answer = answer
        self._reply = Reply(transcript.request.id)
        self._opening: bytes | None = None  # None if no record is kept.

    def resume(self, opening: bytes, progress: bytes) -> list[FromWorker]:
        """Starts its record, or goes through the one that it has, dropping the bytes. Frames mean that it is over."""
        self._opening = b"" if progress else opening
        for event in read_events(progress, opening) if progress else ():
            if isinstance(event, RequestFailed):
                return self.end()
            if choice := self.transcript.record(event):
                self.advance(choice)
        return self.end() if self.transcript.is_finished else []

    def advance(self, choice: Choice) -> list[FromWorker]:
        """The frames that follow from the change just recorded in `choice`."""
        answer, reply, is_finished = self._answer, self._reply, self.transcript.is_finished
        if self.is_whole:  # Its last event is not kept: until the End, the frontend has passed nothing on.
            if not is_finished:
                return self._write(b"", choice.last_event)
            return reply.whole(200, self._headers(), answer.ending(self.transcript)) + self.end()
        data = answer.progress(choice, self.transcript) + (answer.ending(self.transcript) if is_finished else b"")
        head = []
        if not reply.is_open and (data or is_finished):
            head = reply.open_stream(200, self._headers(), self._error_event(GenerationError(WORKER_LOST)))
        return head + self._write(data, choice.last_event) + (self.end() if is_finished else [])

    def fail(self, error: HeadraceError) -> list[FromWorker]:
        if not self._reply.is_open:
            return refusal(self._reply, self._dialect, error) + self.end()
        return self._write(self._error_event(error), RequestFailed(self.transcript.request.id, "")) + self.end()

    def end(self) -> list[FromWorker]:
        transcript = self.transcript
        return self._reply.end(
            transcript.num_prompt_tokens, transcript.num_cached_tokens, transcript.num_generated_tokens
        )

    def _write(self, data: bytes, cause: Event) -> list[FromWorker]:
        if self._opening is None:
            return self._reply.write(data)
        progress, self._opening = self._opening + record_of(cause), b""
        return self._reply.write(data, progress)

    def _headers(self) -> dict[str, str]:
        times = Times(self._validation_seconds, self._queue_seconds, max(0, time.time() - self._parsed))
        return self._answer.headers(self.transcript, times)

    def _error_event(self, error: HeadraceError) -> bytes:
        return self._answer.error_event(self._dialect.describe_error(error)[1])


def refusal(reply: Reply, dialect: Dialect, error: HeadraceError) -> list[FromWorker]:
    status, body = dialect.describe_error(error)
    return reply.whole(status, Framing.JSON.headers, Framing.JSON.frame(body))


def reportable(error: Exception) -> HeadraceError:
    if isinstance(error, HeadraceError):
        return error
    log.error("A request failed", exc_info=error)
    return GenerationError(f"The request failed in the worker: {type(error).__name__}.")
