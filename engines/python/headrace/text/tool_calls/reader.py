"""Lets a parser be written as if it had the whole text, though the text arrives in pieces."""

from collections.abc import Callable, Generator
from typing import TypeVar

import regex

T = TypeVar("T")
Parsing = Generator[None, None, T]
"""A parsing coroutine, which yields when it needs more text."""

Emit = Callable[[str], None]


class Reader:
    """No result depends on where the text was cut."""

    def __init__(self) -> None:
        self.unread = ""
        self.is_last = False

    def push(self, text: str, is_last: bool) -> None:
        self.unread, self.is_last = self.unread + text, is_last

    def has_more(self) -> Parsing[bool]:
        while not (self.unread or self.is_last):
            yield
        return bool(self.unread)

    def peek(self, pattern: regex.Pattern[str]) -> Parsing[regex.Match[str] | None]:
        while not self.is_last and pattern.fullmatch(self.unread, partial=True):
            yield
        return pattern.match(self.unread)

    def take(self, pattern: regex.Pattern[str]) -> Parsing[regex.Match[str] | None]:
        if match := (yield from self.peek(pattern)):
            self.unread = self.unread[match.end() :]
        return match

    def until(self, pattern: regex.Pattern[str], emit: Emit, strips: bool = False, skipped: int = 0) -> Parsing[None]:
        """Emits the text before the first match that starts at `skipped` or later, or else all the text.

        With `strips`, white space before the match stays unread too.
        """
        while True:
            text = self.unread
            match = pattern.search(text, skipped, partial=not self.is_last)
            end = match.start() if match else len(text)
            if strips and (match or not self.is_last):
                end = len(text[:end].rstrip())
            emit(text[:end])
            self.unread, skipped = text[end:], max(0, skipped - end)
            if self.is_last or (match and not match.partial):
                return
            yield
