"""The fixed text around reasoning and tool calls, described once for writing, parsing and grammars."""

from dataclasses import dataclass
from functools import cached_property

import regex

NAME, ID = "$name", "$id"
MARKER = regex.compile(r"<[^<>\s$]+>|\[[A-Z_/]+\]")
"""Text that a tokenizer may have as a special token."""

_PIECE = regex.compile(rf"(\$name|\$id|[\s~]+|{MARKER.pattern})")
_TOOL_NAME = r"[\w.:/-](?:[\w.:/ -]{0,126}[\w.:/-])?"


@dataclass(frozen=True, init=False)
class Markup:
    """Any of some spellings, of which the first is the usual one.

    In a spelling, `$name` is the name of a tool or an argument, and `$id` is an id that the model makes up.
    White space stands for any white space or none. So does `~`, where the usual spelling has none.
    """

    spellings: tuple[str, ...]

    def __init__(self, *spellings: str) -> None:
        object.__setattr__(self, "spellings", spellings)

    def __bool__(self) -> bool:
        return bool(self.spellings)

    def __add__(self, other: "Markup") -> "Markup":
        return Markup(*(first + second for first in self.spellings for second in other.spellings))

    def __or__(self, other: "Markup") -> "Markup":
        return Markup(*self.spellings, *other.spellings)

    def write(self, name: str = "") -> str:
        return self.spellings[0].replace("~", "").replace(ID, "0").replace(NAME, name) if self else ""

    @property
    def markers(self) -> set[str]:
        return {marker for spelling in self.spellings for marker in MARKER.findall(spelling)}

    @cached_property
    def pattern(self) -> regex.Pattern[str]:
        return self.pattern_with(_TOOL_NAME)

    def pattern_with(self, name: str) -> regex.Pattern[str]:
        """The group `name` captures `$name`, which must match the given pattern."""
        wildcards = {NAME: f"(?P<name>{name})", ID: r"\w{1,64}"}

        def source(piece: str) -> str:
            return r"\s*+" if is_space(piece) else wildcards.get(piece) or regex.escape(piece)

        sources = ("".join(map(source, pieces_of(spelling))) for spelling in self.spellings)
        return regex.compile("|".join(sources) if self else r"[^\s\S]")


NOTHING = Markup()
"""Matches no text at all."""

EMPTY, SPACE = Markup(""), Markup("~")


def pieces_of(spelling: str) -> list[str]:
    """Splits a spelling into wildcards, white space, markers and other text."""
    return [piece for piece in _PIECE.split(spelling) if piece]


def is_space(piece: str) -> bool:
    return not piece.replace("~", "").strip()
