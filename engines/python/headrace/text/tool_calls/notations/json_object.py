"""Arguments as a JSON object."""

import json
from collections.abc import Mapping
from typing import Any

from headrace.text.grammar.rules import Rules
from headrace.text.grammar.schemas import Schema
from headrace.text.grammar.values import JSON, ValueGrammar
from headrace.text.tool_calls.reader import Emit, Parsing, Reader


class _JsonObject:
    @property
    def markers(self) -> set[str]:
        return set()

    def write(self, arguments: Mapping[str, Any]) -> str:
        return json.dumps(arguments, ensure_ascii=False)

    def parse(self, reader: Reader, schema: Schema, emit: Emit) -> Parsing[None]:
        nesting, end = _Nesting(), None
        while end is None and (yield from reader.has_more()):
            text = reader.unread
            end = next((n for n, character in enumerate(text, start=1) if nesting.closes_at(character)), None)
            emit(text[:end])
            reader.unread = text[end or len(text) :]

    def grammar(self, rules: Rules, schema: Schema) -> str:
        return ValueGrammar(rules, schema, JSON).value(schema.root)


JSON_OBJECT = _JsonObject()


class _Nesting:
    """Tracks the depth of JSON braces, ignoring braces inside strings."""

    def __init__(self) -> None:
        self._depth = 0
        self._is_quoted = self._is_escaped = False

    def closes_at(self, character: str) -> bool:
        if self._is_escaped:
            self._is_escaped = False
        elif self._is_quoted:
            self._is_escaped, self._is_quoted = character == "\\", character != '"'
        else:
            self._is_quoted = character == '"'
            self._depth += (character == "{") - (character == "}")
        return self._depth == 0 and character == "}"
