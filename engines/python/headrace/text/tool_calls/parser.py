"""Splits a chat's answer, as it arrives, into reasoning, content and function calls."""

import json
import re
from collections.abc import Generator
from dataclasses import dataclass, field
from enum import Enum
from typing import TypeVar

from headrace.text.tool_calls.markup import END_THINK, MISTRAL_NAMED, THINK, Markup, Thinking

T = TypeVar("T")
_Reading = Generator[None, None, T]
"""Yields when it needs more text."""

_NAME_THEN_ARGUMENTS = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')
_NAME_THEN_MARK = re.compile(r"([^\[]+?)\s*(?:\[CALL_ID\]\w+)?\[ARGS\]\s*\{")
_MAX_HEAD_CHARACTERS = 200


class Kind(Enum):
    REASONING = "reasoning"
    CONTENT = "content"
    CALL = "call"


@dataclass(slots=True)
class Part:
    number: int
    kind: Kind
    name: str = ""  # Of the function that is called.
    texts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments as JSON."""
        return "".join(self.texts)


@dataclass(frozen=True, slots=True)
class Delta:
    part: Part
    text: str
    opens: bool  # The part before it, if any, is then complete.


class Splitter:
    """White space beside a mark is dropped. What looks like a call, and is none of an offered function, is content."""

    def __init__(self, markup: Markup) -> None:
        self.parts: list[Part] = []
        self.is_thinking = False
        self.is_done = False  # The one call that was allowed is complete.
        self._markup = markup
        self._names = {each.name for each in markup.tools.functions}
        self._unread = ""
        self._is_last = False
        self._deltas: list[Delta] = []
        self._reading = self._read()

    def push(self, text: str, *, is_last: bool = False) -> tuple[Delta, ...]:
        self._unread, self._is_last, self._deltas = self._unread + text, is_last, []
        next(self._reading, None)
        return tuple(self._deltas)

    def _read(self) -> _Reading[None]:
        start = 0 if self._markup.thinking is Thinking.UNEXPECTED else (yield from self._pass_over(0, (THINK,)))
        if self._markup.thinking is Thinking.BEGUN or THINK in self._unread[:start]:
            self._unread, self.is_thinking = self._unread[start:], True
            yield from self._copy_until(Kind.REASONING, END_THINK)
            end = yield from self._pass_over(0, (END_THINK,))
            self._unread, self.is_thinking = self._unread[end:], False
        opener = self._markup.form.opener if self._names else ""
        while not self.is_done and (yield from self._has(1)):
            if not (self._names and (yield from self._calls())) or self._unread:
                yield from self._copy_until(Kind.CONTENT, opener, skipped=self._length_through(opener))

    def _length_through(self, opener: str) -> int:
        """Of an opener at the start of the unread text, where it has turned out to open nothing."""
        return self._unread.index(opener) + len(opener) if self._unread.lstrip().startswith(opener) else 0

    def _calls(self) -> _Reading[bool]:
        """Reads nothing unless a call comes."""
        form = self._markup.form
        start = yield from self._pass_over(0, form.marks)
        if not self._unread[:start].lstrip().startswith(form.opener) or not (yield from self._call(start)):
            return False
        while self._markup.tools.allows_several:
            start = yield from self._pass_over(0, form.marks)
            if not (yield from self._call(start)):
                rest = self._unread if self._unread[start:] else ""
                for mark in form.closing:
                    rest = rest.lstrip().removeprefix(mark.strip())
                self._unread = rest.lstrip()
                return True
        self.is_done, self._unread = True, ""
        return True

    def _call(self, start: int) -> _Reading[bool]:
        is_object = self._markup.form is not MISTRAL_NAMED
        if not (yield from self._has(start + 1)) or (self._unread[start] == "{") != is_object:
            return False
        nesting, end = _Nesting(), start
        while (yield from self._has(end + 1)):
            character, end = self._unread[end], end + 1
            pattern = _NAME_THEN_ARGUMENTS if is_object else _NAME_THEN_MARK
            if character == "{" and (head := pattern.fullmatch(self._unread, start, end)) and head[1] in self._names:
                self._unread = self._unread[end - 1 :]
                yield from self._arguments(head[1], is_object)
                return True
            if is_object and nesting.closes_at(character):
                return self._whole_call(start, end)
            if not is_object and end - start > _MAX_HEAD_CHARACTERS:
                break
        return False

    def _arguments(self, name: str, is_in_object: bool) -> _Reading[None]:
        self._open(Kind.CALL, name)
        yield from self._value(_Nesting(), is_kept=True)
        if is_in_object:
            yield from self._value(_Nesting(depth=1), is_kept=False)

    def _value(self, nesting: "_Nesting", is_kept: bool) -> _Reading[None]:
        end = None
        while end is None and (yield from self._has(1)):
            end = next((n for n, each in enumerate(self._unread, start=1) if nesting.closes_at(each)), None)
            text, self._unread = self._unread[:end], self._unread[end or len(self._unread) :]
            self._emit(Kind.CALL, text if is_kept else "")

    def _whole_call(self, start: int, end: int) -> bool:
        """For one that cannot be streamed: its name comes last, or its arguments are absent or in a string."""
        try:
            call = json.loads(self._unread[start:end])
            arguments = call.get("arguments") or call.get("parameters") or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            text = json.dumps(arguments, ensure_ascii=False).encode().decode()  # Fails on half a surrogate pair.
        except (ValueError, RecursionError):
            return False
        if str(call.get("name")) not in self._names or not isinstance(arguments, dict):
            return False
        self._unread = self._unread[end:]
        self._open(Kind.CALL, str(call["name"]))
        self._emit(Kind.CALL, text)
        return True

    def _copy_until(self, kind: Kind, mark: str, skipped: int = 0) -> _Reading[None]:
        """Stops before the mark and the white space before it. With no mark it copies all that comes."""
        while True:
            text, found = self._unread, self._unread.find(mark, skipped) if mark else -1
            end = len(text)
            if found >= 0 or (mark and not self._is_last):
                unsure = (n for n in range(max(skipped, end - len(mark)), end) if mark.startswith(text[n:]))
                end = len(text[: found if found >= 0 else next(unsure, end)].rstrip())
            self._emit(kind, text[:end])
            self._unread, skipped = text[end:], 0
            if found >= 0 or self._is_last:
                return
            yield

    def _pass_over(self, place: int, marks: tuple[str, ...]) -> _Reading[int]:
        """The first place, from this one on, that is neither white space nor one of the marks."""
        while (yield from self._has(place + 1)):
            rest = self._unread[place:]
            if not self._is_last and any(each.startswith(rest) and each != rest for each in marks):
                yield
            elif length := max((len(each) for each in marks if rest.startswith(each)), default=rest[0].isspace()):
                place += length
            else:
                break
        return place

    def _has(self, length: int) -> _Reading[bool]:
        while len(self._unread) < length and not self._is_last:
            yield
        return len(self._unread) >= length

    def _open(self, kind: Kind, name: str = "") -> None:
        self.parts.append(Part(len(self.parts), kind, name))
        self._deltas.append(Delta(self.parts[-1], "", opens=True))

    def _emit(self, kind: Kind, text: str) -> None:
        if text and not (kind is Kind.CONTENT and self._markup.tools.needs_call):  # That is a call's head, cut short.
            if not self.parts or self.parts[-1].kind is not kind:
                self._open(kind)
            self.parts[-1].texts.append(text)
            self._deltas.append(Delta(self.parts[-1], text, opens=False))


class _Nesting:
    """Follows the braces of JSON."""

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
