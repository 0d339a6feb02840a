"""Turns one request's output into frames, in the order that the frontend expects."""

from headrace.worker.frames import Chunk, End, FromWorker, Head


class Reply:
    """Each method returns frames, so that the caller can send a whole step's in one write."""

    def __init__(self, request_id: int) -> None:
        self._request_id = request_id
        self.is_open = False

    def whole(self, status: int, content_type: str, body: bytes) -> list[FromWorker]:
        headers = {"content-type": content_type, "content-length": str(len(body))}
        return [Head(self._request_id, status, headers, b""), *self.write(body)]

    def open_stream(self, content_type: str, abort: bytes) -> list[FromWorker]:
        self.is_open = True
        headers = {"content-type": content_type, "cache-control": "no-cache", "x-accel-buffering": "no"}
        return [Head(self._request_id, 200, headers, abort)]

    def write(self, data: bytes) -> list[FromWorker]:
        return [Chunk(self._request_id, data)] if data else []

    def end(
        self, num_prompt_tokens: int = 0, num_cached_tokens: int = 0, num_generated_tokens: int = 0
    ) -> list[FromWorker]:
        return [End(self._request_id, num_prompt_tokens, num_cached_tokens, num_generated_tokens)]
