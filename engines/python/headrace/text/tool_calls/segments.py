"""The parts of a chat model's output: reasoning, content and tool calls."""

from dataclasses import dataclass, field
from enum import Enum


class Kind(Enum):
    REASONING = "reasoning"
    CONTENT = "content"
    TOOL_CALL = "tool_call"


@dataclass(slots=True)
class Segment:
    """A stretch of the output: reasoning, content, or one tool call."""

    number: int
    kind: Kind
    name: str = ""  # The tool's name, for a tool call.
    texts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a tool call, its arguments as JSON."""
        return "".join(self.texts)


@dataclass(frozen=True, slots=True)
class Delta:
    segment: Segment
    text: str
    opens: bool  # True if this delta starts a segment. The previous segment is then complete.


class Segments:
    """Collects what the parsers find."""

    def __init__(self) -> None:
        self.all: list[Segment] = []
        self._deltas: list[Delta] = []

    def open(self, kind: Kind, name: str = "") -> None:
        self.all.append(Segment(len(self.all), kind, name))
        self._deltas.append(Delta(self.all[-1], "", opens=True))

    def add(self, kind: Kind, text: str) -> None:
        if text:
            if not self.all or self.all[-1].kind is not kind:
                self.open(kind)
            self.all[-1].texts.append(text)
            self._deltas.append(Delta(self.all[-1], text, opens=False))

    def take_deltas(self) -> tuple[Delta, ...]:
        deltas, self._deltas = tuple(self._deltas), []
        return deltas
