"""Arguments as literals that resemble JSON, such as Python's. They are rewritten as JSON while they stream."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import regex

from headrace.text.grammar.rules import Rules
from headrace.text.grammar.schemas import Schema
from headrace.text.grammar.values import COMMA, Style, ValueGrammar
from headrace.text.markup import SPACE, Markup
from headrace.text.tool_calls.notations.tags import as_json, escaped
from headrace.text.tool_calls.reader import Emit, Parsing, Reader

_MAX_DEPTH = 64
_KEY = r"""[^\s<>=,(){}"'](?:[^\n<>=,(){}"']{0,254}[^\s<>=,(){}"'])?"""
_QUOTED_KEY = r"""[^"'\\\n]{0,256}"""
_WORD = regex.compile(r"[\w.+-]+")
_COMMA, _OBJECT, _LIST = (Markup(text).pattern for text in ("~,~", "{~", "[~"))
_QUOTE = regex.compile("[\"']")
_STRING_STOPS = {quote: regex.compile(rf"[\\{quote}]") for quote in "\"'"}
_ESCAPE = regex.compile(r"(?:\\u[0-9a-fA-F]{4})+|\\x[0-9a-fA-F]{2}|\\U000[0-9a-fA-F]{5}|\\[\s\S]")


@dataclass(frozen=True)
class Literals:
    key: Markup  # Of an argument. Objects within a value have the style's.
    closer: str
    style: Style

    @property
    def markers(self) -> set[str]:
        return Markup(self.style.raw_quote).markers

    def write(self, arguments: Mapping[str, Any]) -> str:
        return self._written_members(arguments, self.key) + self.closer

    def parse(self, reader: Reader, schema: Schema, emit: Emit) -> Parsing[None]:
        if not (yield from self._members(reader, emit, self._keys[0], self.closer, depth=0)) and reader.is_last:
            reader.unread = ""

    def grammar(self, rules: Rules, schema: Schema) -> str:
        values = ValueGrammar(rules, schema, self.style)
        return f"{values.arguments(self.key, values.value, COMMA)} {rules.markup(Markup(f'~{self.closer}'))}"

    @cached_property
    def _keys(self) -> tuple[regex.Pattern[str], regex.Pattern[str]]:
        return self.key.pattern_with(_KEY), self.style.key.pattern_with(_KEY if self.style.raw_quote else _QUOTED_KEY)

    def _written_members(self, members: Mapping[str, Any], key: Markup) -> str:
        return self._comma.join(key.write(name) + self._written(value) for name, value in members.items())

    @property
    def _comma(self) -> str:
        return "," if self.style.raw_quote else ", "

    def _written(self, value: Any) -> str:
        quote = self.style.raw_quote
        if isinstance(value, Mapping):
            return f"{{{self._written_members(value, self.style.key)}}}"
        if isinstance(value, list):
            return f"[{self._comma.join(map(self._written, value))}]"
        if isinstance(value, str):
            return quote + value + quote if quote else f'"{escaped(value)}"'
        return json.dumps(value) if quote else repr(value)

    # Each of the following returns whether its value was complete.

    def _members(
        self, reader: Reader, emit: Emit, key: regex.Pattern[str] | None, closer: str, depth: int
    ) -> Parsing[bool]:
        """An object's members, or with no `key` a list's, through the closer."""
        emit("{" if key else "[")
        end, separator = (SPACE + Markup(closer)).pattern, ""
        while not (yield from reader.take(end)):
            name = key and (yield from reader.take(key))
            if (key and not name) or depth > _MAX_DEPTH:
                return False
            emit(separator + (f'"{escaped(name["name"])}": ' if name else ""))
            if not (yield from self._value(reader, emit, depth + 1)):
                return False
            yield from reader.take(_COMMA)
            separator = ", "
        emit("}" if key else "]")
        return True

    def _value(self, reader: Reader, emit: Emit, depth: int) -> Parsing[bool]:
        if (yield from reader.take(_OBJECT)):
            return (yield from self._members(reader, emit, self._keys[1], "}", depth))
        if (yield from reader.take(_LIST)):
            return (yield from self._members(reader, emit, None, "]", depth))
        if word := (yield from reader.take(_WORD)):
            emit(as_json(word[0]))
            return True
        raw_quote = self.style.raw_quote and Markup(self.style.raw_quote).pattern
        if not (quote := (yield from reader.take(raw_quote or _QUOTE))):
            return False
        emit('"')
        while True:
            yield from reader.until(raw_quote or _STRING_STOPS[quote[0]], lambda text: emit(escaped(text)))
            if not (escape := (yield from reader.take(_ESCAPE))):
                break
            emit(escaped(_unescaped(escape[0])))
        is_complete = bool((yield from reader.take(raw_quote or _QUOTE)))
        emit('"' * is_complete)
        return is_complete


def _unescaped(escape: str) -> str:
    """As in Python, an unknown escape keeps its backslash."""
    if len(escape) == 2 and escape[1] not in '"\\/bfnrt':
        return "'" if escape == "\\'" else escape
    return (
        (chr(int(escape[2:], 16)) if escape[1] in "xU" else str(json.loads(f'"{escape}"')))
        .encode(errors="replace")
        .decode()
    )
