"""One generation request, from its parsed form to its last frame."""

import logging
import time

from headrace.contracts.errors import GenerationError, HeadraceError
from headrace.contracts.events import Event, RequestFailed, TokenSampled
from headrace.dialects.call import Answer, Framing, Times
from headrace.dialects.routing import Dialect
from headrace.text.transcript import Choice, Transcript
from headrace.worker.protocol.frames import FromWorker
from headrace.worker.protocol.replay_log import read_events, record_of
from headrace.worker.protocol.reply import WORKER_LOST, Reply

log = logging.getLogger(__name__)


class Job:
    """A failure before the first bytes gets its true status, unless the wait was long enough for a keep-alive."""

    def __init__(self, dialect: Dialect, answer: Answer, transcript: Transcript, reply: Reply, received: float) -> None:
        """`received` is the Unix time at which the frontend received the request."""
        self.stopwatch = reply.stopwatch
        self.transcript = transcript
        self.is_whole = answer.framing is Framing.JSON
        self._dialect = dialect
        self._answer = answer
        self._reply = reply
        self._received = received
        self._opening: bytes | None = None  # The replay log's first record, until it is sent. None: no log is kept.
        self._has_written = False

    def open(self) -> list[FromWorker]:
        """Tells the frontend that a stream is accepted, so that it can keep the connection alive from now on."""
        if self.is_whole:
            return []
        lost = self._answer.error_event(self._dialect.describe_error(GenerationError(WORKER_LOST))[1])
        return self._reply.open_stream(200, self._headers(), lost, keep_alive=self._answer.keep_alive)

    def resume(self, opening: bytes, progress: bytes) -> list[FromWorker]:
        """Starts the replay log, or replays `progress` without sending. Returns frames only if the request is over."""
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
        kept = reply.keep(answer.history(self.transcript)) if is_finished else []
        if self.is_whole:  # The last event is not logged: the client gets nothing before the End.
            if not is_finished:
                return self._write(b"", choice.last_event)
            body = answer.ending(self.transcript)
            return (
                kept + reply.whole(200, self._headers(), body, num_tokens=_num_tokens(choice.last_event)) + self.end()
            )
        data = answer.progress(choice, self.transcript) + (answer.ending(self.transcript) if is_finished else b"")
        self._has_written |= bool(data)
        return kept + self._write(data, choice.last_event) + (self.end() if is_finished else [])

    def finish(self, choice: Choice) -> list[FromWorker]:
        """`advance` for the last change. Any thread may call this, once the job has left the engine."""
        try:
            return self.advance(choice)
        except Exception as error:
            return self.fail(reportable(error))

    def fail(self, error: HeadraceError) -> list[FromWorker]:
        status, body = self._dialect.describe_error(error)
        if not self._has_written:
            event = b"" if self.is_whole else self._answer.error_event(body)
            return self._reply.refuse(status, Framing.JSON.frame(body), event) + self.end()
        progress = self._record(RequestFailed(self.transcript.request.id, ""))
        return self._reply.fail_stream(status, self._answer.error_event(body), progress) + self.end()

    def end(self) -> list[FromWorker]:
        return self._reply.end(self.transcript.num_prompt_tokens, self.transcript.num_cached_tokens)

    def _write(self, data: bytes, cause: Event) -> list[FromWorker]:
        return self._reply.write(data, self._record(cause), _num_tokens(cause))

    def _record(self, cause: Event) -> bytes:
        if self._opening is None:
            return b""
        progress, self._opening = self._opening + record_of(cause), b""
        return progress

    def _headers(self) -> dict[str, str]:
        phases = self.stopwatch.read()
        inference = phases.prompt_seconds + phases.decode_seconds + phases.postprocess_seconds
        queue = max(0, time.time() - self._received - phases.preprocess_seconds - inference)
        return self._answer.headers(self.transcript, Times(phases.preprocess_seconds, queue, inference))


def _num_tokens(event: Event) -> int:
    return int(isinstance(event, TokenSampled))


def refusal(reply: Reply, dialect: Dialect, error: HeadraceError) -> list[FromWorker]:
    status, body = dialect.describe_error(error)
    return reply.refuse(status, Framing.JSON.frame(body))


def reportable(error: Exception) -> HeadraceError:
    if isinstance(error, HeadraceError):
        return error
    log.error("A request failed", exc_info=error)
    return GenerationError(f"The request failed in the worker: {type(error).__name__}.")
