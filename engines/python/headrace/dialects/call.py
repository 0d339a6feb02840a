"""A dialect's interface: it takes an HttpCall, and gives an Answer."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any
from urllib.parse import parse_qsl

import msgspec

from headrace.contracts.errors import InvalidRequestError
from headrace.dialects.body_limits import FOR_TEXT, BodyLimits, unzipped
from headrace.dialects.parsing import looks_like_json, media_type, read_csv_inputs, read_object, read_text
from headrace.text.request import TextRequest
from headrace.text.transcript import Choice, Transcript


@dataclass(frozen=True)
class HttpCall:
    """An HTTP request, with everything that its answer may depend on."""

    route: str
    query: str  # As it was in the URL.
    headers: Mapping[str, str]
    body: bytes
    model_name: str
    answer_id: str
    created: int  # Unix seconds.
    history: bytes = b""  # `Answer.history` of the response that the request continues, if that was kept.
    limits: BodyLimits = FOR_TEXT
    _parsed: list[dict[str, Any] | str] = field(default_factory=list, init=False, repr=False, compare=False)

    @property
    def fields(self) -> dict[str, Any]:
        """The body is parsed once, even if that fails."""
        if not self._parsed:
            try:
                self._parsed.append(self._parse())
            except InvalidRequestError as error:
                self._parsed.append(str(error))
        if isinstance(outcome := self._parsed[0], str):
            raise InvalidRequestError(outcome)
        return outcome

    def _parse(self) -> dict[str, Any]:
        body, content_type = unzipped(self.body), self.header("content-type")
        kind = "" if looks_like_json(body) else media_type(content_type)
        if kind == "text/plain":
            return {"inputs": read_text(body, content_type)}
        if kind == "text/csv":
            return {"inputs": read_csv_inputs(body, FOR_TEXT, content_type)}
        return read_object(body, self.limits)

    def header(self, name: str) -> str:
        """`name` is in lower case. Empty if there is no such header."""
        return next((value for key, value in self.headers.items() if key.lower() == name), "")

    @property
    def asks_to_stream(self) -> bool:
        return ("stream", "true") in parse_qsl(self.query.lower())


class Framing(Enum):
    """How JSON values are laid out in a body. The value is the content type."""

    JSON = "application/json"
    LINES = "application/jsonlines"
    EVENTS = "text/event-stream"
    UNSTATED = ""  # A user's formatter writes the body. An error is a line.

    @property
    def headers(self) -> dict[str, str]:
        return {"content-type": self.value} if self.value else {}

    def frame(self, value: Any) -> bytes:
        data = msgspec.json.encode(value)
        if self is Framing.JSON:
            return data
        # JSON allows these line breaks raw, but clients that split with Unicode's rules would cut there.
        for character in ("\x85", "\u2028", "\u2029"):
            data = data.replace(character.encode(), b"\\u%04x" % ord(character))
        return self.wrap(data)

    def wrap(self, data: bytes) -> bytes:
        """Wraps the data as one event or line of a stream."""
        return b"data: " + data + b"\n\n" if self is Framing.EVENTS else data + b"\n"


def named_event(kind: str, /, **fields: Any) -> bytes:
    """A server-sent event whose name is also its `type`."""
    return f"event: {kind}\n".encode() + Framing.EVENTS.frame({"type": kind, **fields})


@dataclass(frozen=True, slots=True)
class Times:
    """The seconds that a request has spent in each stage so far."""

    validation: float
    queue: float  # In the frontend.
    inference: float


class Answer(ABC):
    """One parsed request. Its bytes follow from the HttpCall and the engine's events alone."""

    request: TextRequest
    framing: Framing
    keep_alive: bytes | None = None  # Sent while a stream is silent. None means the content type's default.

    def headers(self, transcript: Transcript, times: Times) -> dict[str, str]:
        """Called when a stream is accepted, or when a whole answer is ready."""
        return self.framing.headers

    def history(self, transcript: Transcript) -> bytes:
        """What the frontend should keep, once the answer is finished, for a request that continues it."""
        return b""

    def error_event(self, body: dict[str, Any]) -> bytes:
        """The last event of a stream that has failed."""
        return self.framing.frame(body)

    @abstractmethod
    def progress(self, choice: Choice, transcript: Transcript) -> bytes:
        """The bytes to stream after each event; at its first, a choice has no pieces. Unused under Framing.JSON."""

    @abstractmethod
    def ending(self, transcript: Transcript) -> bytes:
        """The rest of the body, once every choice has finished."""
