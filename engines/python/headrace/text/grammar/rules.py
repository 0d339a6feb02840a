"""Collects the rules of a grammar in llguidance's Lark. An expression is a piece of a rule's body, as text."""

import json
import re
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import groupby
from typing import Any

from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.tokenizer import Tokenizer
from headrace.engine.sampling.grammar import MAX_GRAMMAR_CHARACTERS
from headrace.text.markup import ID, MARKER, NAME, Markup, is_space, pieces_of

ANY_TEXT = "/(?s:.*)/"
# With no bound a model can fill its whole answer with legal white space.
WHITE_SPACE = r" |\n\n?[ \t]{0,20}"
MAYBE_SPACE = f"/({WHITE_SPACE})?/"
LARK_KEYWORD = "x-lark"
"""In a string's schema: a grammar for its text."""

_MAX_WORK_CHARACTERS = 2 * MAX_GRAMMAR_CHARACTERS


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def regex_terminal(pattern: str) -> str:
    import llguidance

    return f"/{llguidance.regex_to_lark(pattern, 'dw')}/" if pattern else '""'


class Rules:
    def __init__(self, tokenizer: Tokenizer, field: str) -> None:
        self.special_token = cache(self._special_token)
        self._tokenizer, self._field = tokenizer, field
        self._lines: list[str] = []
        self._names: dict[tuple[str, ...], str] = {}
        self._num_names = self._num_characters = 0

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self, prefix: str = "part") -> str:
        self._num_names += 1
        return f"{prefix}{self._num_names}"

    def define(self, head: str, expression: str) -> None:
        self._count(expression)
        self._lines.append(f"{head}: {expression}")

    def rule(self, expression: str, attributes: str = "", prefix: str = "part") -> str:
        if (key := (expression, attributes, prefix)) in self._names:
            self._count(expression)
        else:
            self._names[key] = self.new_name(prefix)
            self.define(self._names[key] + attributes, expression)
        return self._names[key]

    def terminal(self, expression: str) -> str:
        """One lexeme, which is far cheaper to match than a rule. It cannot hold a special token."""
        return self.rule(expression, prefix="PART")

    def nested(self, grammar: str) -> str:
        return self.rule(f"%lark {{\n{grammar}\n}}")

    def any_of(self, expressions: Iterable[str]) -> str:
        if not (choices := list(dict.fromkeys(expressions))):
            raise self.refusal("a part of the schema allows no value")
        return self.rule(" | ".join(choice.strip() or '""' for choice in choices))

    def markup(self, markup: Markup, name: str = "", after_any_text: bool = False) -> str:
        """`name` is the terminal for `$name`."""
        return self.any_of(self._spelling(spelling, name, after_any_text) for spelling in markup.spellings)

    def plain_markup(self, markup: Markup, name: str = "") -> list[str]:
        """A terminal for each spelling that has no special token."""
        every = map(pieces_of, markup.spellings)
        return [self._run(pieces, name) for pieces in every if pieces and not any(map(self.special_token, pieces))]

    def text_through(self, closer: str, schema: Mapping[str, Any], padding: str = "") -> str:
        """A string that is written as it is, and then its closer. `padding` stands on both sides of it."""
        pad, end = literal(padding) if padding else "", self.special_token(closer)
        if grammar := schema.get(LARK_KEYWORD):
            return self.rule(f"{pad} {self.nested(grammar)} {pad} {end or literal(closer)}")
        limits = _limits_of_text(schema)
        # The parser stops at the closer's spelling, so the text must not hold it. A lazy lexeme sees to that, unless
        # a limit is still unmet there. Beside a pattern, ruling the closer out costs too much.
        if (end or "minLength" in schema) and "pattern" not in schema:
            limits = [*(limits or [ANY_TEXT]), f"~({ANY_TEXT} {literal(closer)} {ANY_TEXT})"]
        text = f"{pad} ({' & '.join(limits)}) {pad}{'?' if pad else ''}" if limits else ANY_TEXT
        return self.rule(f"{self.terminal(text)} {end}") if end else self.rule(f"{text} {literal(closer)}", "[lazy]")

    def refusal(self, cause: str) -> InvalidRequestError:
        return InvalidRequestError(f"`{self._field}` cannot be enforced: {cause}", self._field)

    def _count(self, expression: str) -> None:
        self._num_characters += len(expression)
        if self._num_characters > _MAX_WORK_CHARACTERS:
            raise self.refusal(f"it has more than {MAX_GRAMMAR_CHARACTERS} characters")

    def _spelling(self, spelling: str, name: str, after_any_text: bool) -> str:
        parts = []
        before, wildcard, after = spelling.partition(NAME)  # So that hundreds of names can share what comes before.
        for pieces in (pieces_of(before), pieces_of(wildcard + after)):
            for token, group in groupby(pieces, key=self.special_token):
                run = list(group)
                parts += [token] * len(run) if token else [self._run(run, name)]
        if after_any_text:  # Plain text would match the markup too, unless the lexeme ends at its first chance.
            first = f"{ANY_TEXT} {parts[0]}"
            parts[0] = first if parts[0].startswith("<") else self.rule(first, "[lazy]")
        return " ".join(parts)

    def _run(self, pieces: list[str], name: str) -> str:
        wildcards = {NAME: name, ID: "/[a-zA-Z0-9_]{1,64}/"}
        texts = (MAYBE_SPACE if is_space(piece) else wildcards.get(piece) or literal(piece) for piece in pieces)
        return self.terminal(" ".join(texts))

    def _special_token(self, text: str) -> str | None:
        tokenizer = self._tokenizer
        token_ids = tokenizer.encode(text, add_special_tokens=False) if MARKER.fullmatch(text) else ()
        for token_id in tokenizer.special_token_ids.intersection(token_ids):
            if tokenizer.token_bytes(token_id, None).strip() == text.encode():
                return f"<[{token_id}]>"
        return None


def _limits_of_text(schema: Mapping[str, Any]) -> list[str]:
    """Terminals that a string must all match."""
    limits = [f"({' | '.join(map(literal, schema['enum']))})"] if "enum" in schema else []
    if schema.keys() & {"minLength", "maxLength"}:
        limits.append(f"/(?s:.){{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}}/")
    if pattern := schema.get("pattern"):
        is_anchored = pattern.startswith("^"), bool(re.search(r"(?<!\\)\$$", pattern))
        core = pattern[is_anchored[0] : len(pattern) - is_anchored[1]]
        before, after = ("" if anchored else "(?s:.*)" for anchored in is_anchored)
        limits.append(regex_terminal(f"{before}({core}){after}"))
    return limits
