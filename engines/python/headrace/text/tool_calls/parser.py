"""A streaming parser that splits a chat model's output into reasoning, content and tool calls."""

import json
import re
from collections.abc import Generator
from dataclasses import dataclass, field
from enum import Enum
from typing import TypeVar

from headrace.text.tool_calls.syntax import END_THINK, MISTRAL_NAMED, THINK, OutputSyntax, Reasoning

T = TypeVar("T")
_Parsing = Generator[None, None, T]
"""A parsing coroutine, which yields when it needs more text."""

_NAME_THEN_ARGUMENTS = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')
_NAME_THEN_MARKER = re.compile(r"([^\[]+?)\s*(?:\[CALL_ID\]\w+)?\[ARGS\]\s*\{")
_MAX_HEAD_CHARACTERS = 200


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


class OutputParser:
    """White space beside a marker is dropped. An apparent tool call that names no offered tool is content."""

    def __init__(self, syntax: OutputSyntax) -> None:
        self.segments: list[Segment] = []
        self.is_reasoning = False
        self.is_done = False  # Parallel tool calls are off, and the one allowed call is complete.
        self._syntax = syntax
        self._names = {tool.name for tool in syntax.tools.offered}
        self._unread = ""
        self._is_last = False
        self._deltas: list[Delta] = []
        self._parsing = self._parse()

    def push(self, text: str, *, is_last: bool = False) -> tuple[Delta, ...]:
        self._unread, self._is_last, self._deltas = self._unread + text, is_last, []
        next(self._parsing, None)
        return tuple(self._deltas)

    def _parse(self) -> _Parsing[None]:
        start = 0 if self._syntax.reasoning is Reasoning.UNEXPECTED else (yield from self._skip(0, (THINK,)))
        if self._syntax.reasoning is Reasoning.BEGUN or THINK in self._unread[:start]:
            self._unread, self.is_reasoning = self._unread[start:], True
            yield from self._emit_until(Kind.REASONING, END_THINK)
            end = yield from self._skip(0, (END_THINK,))
            self._unread, self.is_reasoning = self._unread[end:], False
        opener = self._syntax.tool_format.opener if self._names else ""
        while not self.is_done and (yield from self._has(1)):
            if not (self._names and (yield from self._tool_calls())) or self._unread:
                yield from self._emit_until(Kind.CONTENT, opener, skipped=self._length_through(opener))

    def _length_through(self, opener: str) -> int:
        """The length to skip when the unread text starts with an opener that no tool call follows."""
        return self._unread.index(opener) + len(opener) if self._unread.lstrip().startswith(opener) else 0

    def _tool_calls(self) -> _Parsing[bool]:
        """Parses consecutive tool calls. Consumes nothing, and returns False, if no tool call starts here."""
        tool_format = self._syntax.tool_format
        start = yield from self._skip(0, tool_format.markers)
        if not self._unread[:start].lstrip().startswith(tool_format.opener) or not (yield from self._tool_call(start)):
            return False
        while self._syntax.tools.allows_parallel:
            start = yield from self._skip(0, tool_format.markers)
            if not (yield from self._tool_call(start)):
                rest = self._unread if self._unread[start:] else ""
                for marker in tool_format.closing:
                    rest = rest.lstrip().removeprefix(marker.strip())
                self._unread = rest.lstrip()
                return True
        self.is_done, self._unread = True, ""
        return True

    def _tool_call(self, start: int) -> _Parsing[bool]:
        is_object = self._syntax.tool_format is not MISTRAL_NAMED
        if not (yield from self._has(start + 1)) or (self._unread[start] == "{") != is_object:
            return False
        nesting, end = _Nesting(), start
        while (yield from self._has(end + 1)):
            character, end = self._unread[end], end + 1
            pattern = _NAME_THEN_ARGUMENTS if is_object else _NAME_THEN_MARKER
            if character == "{" and (head := pattern.fullmatch(self._unread, start, end)) and head[1] in self._names:
                self._unread = self._unread[end - 1 :]
                yield from self._arguments(head[1], is_object)
                return True
            if is_object and nesting.closes_at(character):
                return self._buffered_tool_call(start, end)
            if not is_object and end - start > _MAX_HEAD_CHARACTERS:
                break
        return False

    def _arguments(self, name: str, is_in_object: bool) -> _Parsing[None]:
        self._open(Kind.TOOL_CALL, name)
        yield from self._value(_Nesting(), is_kept=True)
        if is_in_object:
            yield from self._value(_Nesting(depth=1), is_kept=False)

    def _value(self, nesting: "_Nesting", is_kept: bool) -> _Parsing[None]:
        end = None
        while end is None and (yield from self._has(1)):
            end = next((n for n, char in enumerate(self._unread, start=1) if nesting.closes_at(char)), None)
            text, self._unread = self._unread[:end], self._unread[end or len(self._unread) :]
            self._emit(Kind.TOOL_CALL, text if is_kept else "")

    def _buffered_tool_call(self, start: int, end: int) -> bool:
        """Parses a tool call that cannot be streamed: its name comes last, or its arguments are absent or a string."""
        try:
            call = json.loads(self._unread[start:end])
            arguments = call.get("arguments") or call.get("parameters") or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            text = json.dumps(arguments, ensure_ascii=False).encode().decode()  # Fails on a lone surrogate.
        except (ValueError, RecursionError):
            return False
        if str(call.get("name")) not in self._names or not isinstance(arguments, dict):
            return False
        self._unread = self._unread[end:]
        self._open(Kind.TOOL_CALL, str(call["name"]))
        self._emit(Kind.TOOL_CALL, text)
        return True

    def _emit_until(self, kind: Kind, marker: str, skipped: int = 0) -> _Parsing[None]:
        """Emits text up to the marker and the white space before it. With an empty marker, emits all the text."""
        while True:
            text, found = self._unread, self._unread.find(marker, skipped) if marker else -1
            end = len(text)
            if found >= 0 or (marker and not self._is_last):
                unsure = (n for n in range(max(skipped, end - len(marker)), end) if marker.startswith(text[n:]))
                end = len(text[: found if found >= 0 else next(unsure, end)].rstrip())
            self._emit(kind, text[:end])
            self._unread, skipped = text[end:], 0
            if found >= 0 or self._is_last:
                return
            yield

    def _skip(self, place: int, markers: tuple[str, ...]) -> _Parsing[int]:
        """The first position from `place` on that is neither white space nor one of the markers."""
        while (yield from self._has(place + 1)):
            rest = self._unread[place:]
            if not self._is_last and any(marker.startswith(rest) and marker != rest for marker in markers):
                yield
            elif length := max(map(len, filter(rest.startswith, markers)), default=rest[0].isspace()):
                place += length
            else:
                break
        return place

    def _has(self, length: int) -> _Parsing[bool]:
        while len(self._unread) < length and not self._is_last:
            yield
        return len(self._unread) >= length

    def _open(self, kind: Kind, name: str = "") -> None:
        self.segments.append(Segment(len(self.segments), kind, name))
        self._deltas.append(Delta(self.segments[-1], "", opens=True))

    def _emit(self, kind: Kind, text: str) -> None:
        # When a tool call is required, apparent content can only be a truncated tool call.
        if text and not (kind is Kind.CONTENT and self._syntax.tools.is_required):
            if not self.segments or self.segments[-1].kind is not kind:
                self._open(kind)
            self.segments[-1].texts.append(text)
            self._deltas.append(Delta(self.segments[-1], text, opens=False))


class _Nesting:
    """Tracks the depth of JSON braces, ignoring braces inside strings."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._is_quoted = self._is_escaped = False

    def closes_at(self, character: str) -> bool:
        if self._is_escaped:
            self._is_escaped = False
        elif self._is_quoted:
            self._is_escaped, self._is_quoted = character == "\\", character != '"'
        else:
            self._is_quoted = character == '"'
            self._depth += (character == "{") - (character == "}")
        return self._depth == 0
