"""Arguments as XML-like tags. Strings have no quotes, so the schema gives each value its type."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec
import regex

from headrace.text.grammar.rules import Rules, literal
from headrace.text.grammar.schemas import Node, Schema, type_of
from headrace.text.grammar.values import JSON, ValueGrammar
from headrace.text.markup import Markup
from headrace.text.tool_calls.reader import Emit, Parsing, Reader

_KEY = r"[^<>\n]{1,256}"
_QUOTE, _STRING_STOP, _ESCAPE_OR_END = map(regex.compile, ('"', r'[\\"\n]', r'\\.|["\n]'))


@dataclass(frozen=True)
class Tags:
    key: Markup
    closer: str
    padding: str = ""  # On both sides of a value, and no part of it.

    @property
    def markers(self) -> set[str]:
        return (self.key | Markup(self.closer)).markers

    def write(self, arguments: Mapping[str, Any]) -> str:
        texts = {key: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for key, v in arguments.items()}
        pad = self.padding
        return "".join(f"{self.key.write(key)}{pad}{text}{pad}{self.closer}" for key, text in texts.items())

    def parse(self, reader: Reader, schema: Schema, emit: Emit) -> Parsing[None]:
        key_pattern, start, end = self._patterns
        emit("{")
        separator = ""
        while key := (yield from reader.take(key_pattern)):
            emit(f"{separator}{json.dumps(key['name'], ensure_ascii=False)}: ")
            yield from reader.take(start)
            texts: list[str] = []
            if is_string := (cases := schema.cases_of_key(key["name"])) and all(c["type"] == "string" for c in cases):
                emit('"')
            if cases and all(case["type"] != "string" for case in cases):
                yield from _through_json_strings(reader, self.closer, texts.append)
            yield from reader.until(end, (lambda text: emit(escaped(text))) if is_string else texts.append)
            if not (yield from reader.take(end)):
                return
            emit('"' if is_string else _typed("".join(texts), cases))
            separator = ", "
        if key_pattern.fullmatch(reader.unread, partial=True):  # Cut short: more arguments may have been coming.
            reader.unread = ""
        else:
            emit("}")

    def grammar(self, rules: Rules, schema: Schema) -> str:
        values, pad = ValueGrammar(rules, schema, JSON), literal(self.padding) if self.padding else ""

        def other(case: Node) -> str:
            return f"{pad} {values.word(case) or values.value(case)} {pad} {rules.markup(Markup(self.closer))}"

        def value(node: Node) -> str:
            cases = schema.cases(node)
            if any(case == {"type": "string"} for case in cases):
                return rules.text_through(self.closer, {})
            return rules.any_of(
                rules.text_through(self.closer, case, self.padding) if case["type"] == "string" else other(case)
                for case in cases
            )

        return values.arguments(self.key, value, separator="")

    @cached_property
    def _patterns(self) -> tuple[regex.Pattern[str], ...]:
        pad = f"(?:{regex.escape(self.padding)})?"
        return self.key.pattern_with(_KEY), regex.compile(pad), regex.compile(pad + regex.escape(self.closer))


def escaped(text: str) -> str:
    """As it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def as_json(word: str) -> str:
    """Templates write booleans and null as Python does, and models follow them."""
    return {"True": "true", "False": "false", "None": "null"}.get(word, word)


def _through_json_strings(reader: Reader, closer: str, emit: Emit) -> Parsing[None]:
    """Reads up to the first closer that is not inside a JSON string."""
    stop = regex.compile(f'"|{regex.escape(closer)}')
    while True:
        yield from reader.until(stop, emit)
        if not (quote := (yield from reader.take(_QUOTE))):
            return
        emit(quote[0])
        while True:
            yield from reader.until(_STRING_STOP, emit)
            match = yield from reader.take(_ESCAPE_OR_END)
            emit(match[0] if match else "")
            if not (match and match[0][0] == "\\"):
                break


def _typed(text: str, cases: list[Node]) -> str:
    """A value's JSON. It is a string unless it reads as another type that the schema allows."""
    types = {case["type"] for case in cases}
    if not any(text in case.get("enum", ()) for case in cases):
        with suppress(ValueError, RecursionError, msgspec.DecodeError):
            kind = type_of(msgspec.json.decode(source := as_json(text.strip())))
            if kind != "string" and (
                "string" not in types or kind in types or (kind == "integer" and "number" in types)
            ):
                return source
    return f'"{escaped(text)}"'
