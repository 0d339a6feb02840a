"""Turns one request's output into frames, in the order that the frontend expects."""

from collections.abc import Mapping

from headrace.contracts.stopwatch import Stopwatch
from headrace.dialects.call import Framing
from headrace.dialects.parsing import media_type
from headrace.worker.protocol.frames import BodyPart, End, FromWorker, Head

WORKER_LOST = "The worker stopped before the answer was complete."

_SSE_COMMENT = b": keep-alive\n\n"


class Reply:
    """Each method returns frames, so that the caller can send a whole step's output in one write."""

    def __init__(self, request_id: int) -> None:
        self._request_id = request_id
        self.is_open = False
        self._late_status: int | None = None
        self.stopwatch = Stopwatch()

    def whole(
        self, status: int, headers: Mapping[str, str], body: bytes, reason: str = "", num_tokens: int = 0
    ) -> list[FromWorker]:
        return [Head(self._request_id, status, reason, dict(headers)), *self.write(body, b"", num_tokens)]

    def open_stream(
        self, status: int, headers: Mapping[str, str], abort: bytes, reason: str = "", keep_alive: bytes | None = None
    ) -> list[FromWorker]:
        self.is_open = True
        content_type = next((value for name, value in headers.items() if name.lower() == "content-type"), None)
        default = _SSE_COMMENT if media_type(content_type) == Framing.EVENTS.value else b""
        headers = {"cache-control": "no-cache", "x-accel-buffering": "no", **headers}
        return [Head(self._request_id, status, reason, headers, True, abort, keep_alive or default)]

    def refuse(self, status: int, body: bytes, error_event: bytes = b"") -> list[FromWorker]:
        """If a keep-alive has opened the stream already, the client gets the `error_event` instead."""
        return [Head(self._request_id, status, "", Framing.JSON.headers, abort=error_event), *self.write(body)]

    def write(self, data: bytes, progress: bytes = b"", num_tokens: int = 0) -> list[FromWorker]:
        return [BodyPart(self._request_id, data, progress, num_tokens)] if data or progress or num_tokens else []

    def keep(self, history: bytes) -> list[FromWorker]:
        """Must come before the last of the body, or a quick client would not find it."""
        return [BodyPart(self._request_id, b"", history=history)] if history else []

    def fail_stream(self, status: int, data: bytes, progress: bytes = b"") -> list[FromWorker]:
        self._late_status = status
        return self.write(data, progress)

    def end(self, num_prompt_tokens: int = 0, num_cached_tokens: int = 0) -> list[FromWorker]:
        return [End(self._request_id, num_prompt_tokens, num_cached_tokens, self.stopwatch.read(), self._late_status)]
