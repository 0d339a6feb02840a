"""Keeps a client's text from becoming control tokens when a chat template writes it into a prompt.

A control token is recognised by its spelling, so an invisible BREAK goes inside each bracket that the client wrote.
The template's own tokens are then the only ones that are whole, even if it has joined or edited the client's strings.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from headrace.contracts.tokenizer import Message, Tokenizer
from headrace.text.request import Chat
from headrace.text.tool_calls.forms import FALLBACK, detect_form

BREAK = "\udb80"  # A lone surrogate, which no valid request can contain.

# ASCII brackets, and the Unicode variants that a tokenizer's normaliser maps to them.
_OPENING, _CLOSING = "<[\uff1c\uff3b\ufe64\ufe47", ">]\uff1e\uff3d\ufe65\ufe48"
_BRACKETED = re.compile(r"<[^<>\[\]]{1,128}>|\[[^<>\[\]]{1,128}\]")
_REASONING_MARKER = re.compile(r"(?i).*think.*|<\|channel>|<channel\|>")


@lru_cache(maxsize=4)
def escaping_for(tokenizer: Tokenizer) -> "Escaping":
    return Escaping(tokenizer)


def unescaped(text: str) -> str:
    return text.replace(BREAK, "")


def with_breaks_restored(rendered: str) -> str:
    """Restores each BREAK that a template wrote as an escape sequence, by printing an object or ASCII-only JSON."""
    return rendered.replace(ascii(BREAK)[1:-1], BREAK)


def added_ends(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The tokens that `add_special_tokens` puts before and after a text."""
    bare, whole = (tokenizer.encode("a", add_special_tokens=adds) for adds in (False, True))
    start = whole.index(bare[0])
    return whole[:start], whole[start + len(bare) :]


class Escaping:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._ids = ids = tokenizer.control_tokens
        # Only unbracketed tokens are listed, which keeps the search fast among a thousand reserved tokens.
        irregular = _any_of(text for text in ids if not _BRACKETED.fullmatch(text))
        self._irregular = re.compile(irregular)
        self._candidates = re.compile(f"{irregular}|{_BRACKETED.pattern}")
        form = detect_form(tokenizer.chat_template) or FALLBACK
        own = form.call_markers | (form.reasoning_start | form.reasoning_end).markers
        markers = [*(own - form.dropped.markers), *filter(_REASONING_MARKER.fullmatch, ids)]  # Those may end a turn.
        self._assistant_markers = re.compile(f"({_any_of(markers)})")

    def escape(self, chat: Chat) -> Chat:
        offered = [
            replace(tool, description=self.escape_text(tool.description), parameters=self._value(tool.parameters))
            for tool in chat.tools.offered
        ]
        messages = [self._message(message) for message in chat.messages]
        return Chat(messages, self._value(chat.variables), replace(chat.tools, offered=offered), chat.images)

    def escape_text(self, text: str) -> str:
        text = self._irregular.sub(lambda match: BREAK.join(match[0]), text)
        for opening, closing in zip(_OPENING, _CLOSING, strict=True):
            text = text.replace(opening, opening + BREAK).replace(closing, BREAK + closing)
        return text

    def control_ids(self, text: str) -> list[int]:
        return [self._ids[match[0]] for match in self._matches(text)]

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Encodes a rendered, escaped chat. If the client's text spells no control token, this is plain encoding."""
        tokenizer = self._tokenizer
        token_ids = tokenizer.encode(unescaped(text), add_special_tokens=add_special_tokens)
        if BREAK not in text:
            return token_ids
        before, after = added_ends(tokenizer) if add_special_tokens else ([], [])
        inner, controls = token_ids[len(before) : len(token_ids) - len(after)], set(self._ids.values())
        if [token_id for token_id in inner if token_id in controls] == self.control_ids(text):
            return token_ids
        return [*before, *tokenizer.encode_pieces([*self._pieces(text)]), *after]

    def _message(self, message: Message) -> Message:
        """An assistant message keeps its reasoning and tool call markers, which the model itself writes."""
        content = message["content"]
        parts = self._assistant_markers.split(content) if message["role"] == "assistant" else [content]
        parts[::2] = map(self.escape_text, parts[::2])
        return {
            name: "".join(parts) if name == "content" else value if name == "role" else self._value(value)
            for name, value in message.items()
        }

    def _value(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._key(key): self._value(member) for key, member in value.items()}
        if isinstance(value, list | tuple):
            return [self._value(member) for member in value]
        return self.escape_text(value) if isinstance(value, str) else value

    def _key(self, key: Any) -> Any:
        """Some templates write the keys of a schema as XML tags, with brackets of their own."""
        return BREAK + key if f"<{key}>" in self._ids or f"</{key}>" in self._ids else self._value(key)

    def _matches(self, text: str) -> Iterator[re.Match[str]]:
        return (match for match in self._candidates.finditer(text) if match[0] in self._ids)

    def _pieces(self, text: str) -> Iterator[str | int]:
        place = 0
        for match in self._matches(text):
            yield from (unescaped(text[place : match.start()]), self._ids[match[0]])
            place = match.end()
        yield unescaped(text[place:])


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or r"(?!)"
