"""What a dialect is given, and what it gives back."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any, Protocol

import msgspec

from headrace.dialects.parsing import read_object
from headrace.text.request import TextRequest
from headrace.text.transcript import Choice, Transcript


@dataclass(frozen=True)
class Call:
    """An HTTP request, with everything that its answer may depend on."""

    route: str
    query: Mapping[str, str]
    headers: Mapping[str, str]  # Names are in lower case.
    body: bytes
    model_name: str
    answer_id: str
    created: int  # Unix seconds.

    @cached_property
    def fields(self) -> dict[str, Any]:
        return read_object(self.body)

    @property
    def asks_to_stream(self) -> bool:
        return self.query.get("stream", "").lower() == "true"


class Framing(Enum):
    """How JSON values are laid out in a body. The value is the content type."""

    JSON = "application/json"
    LINES = "application/jsonlines"
    EVENTS = "text/event-stream"

    def frame(self, value: Any) -> bytes:
        data = msgspec.json.encode(value)
        if self is Framing.JSON:
            return data
        # JSON allows these line breaks raw, but clients that split with Unicode's rules would cut there.
        for character in ("\x85", "\u2028", "\u2029"):
            data = data.replace(character.encode(), b"\\u%04x" % ord(character))
        return data + b"\n" if self is Framing.LINES else b"data: " + data + b"\n\n"


class Answer(Protocol):
    """One parsed request. It keeps no state: its bytes follow from the transcript."""

    request: TextRequest
    framing: Framing

    def progress(self, choice: Choice) -> bytes:
        """What to stream after each event. The choice has no pieces yet at its first. Unused under Framing.JSON."""
        ...

    def ending(self, transcript: Transcript) -> bytes:
        """The rest of the body, once every choice has finished."""
        ...
