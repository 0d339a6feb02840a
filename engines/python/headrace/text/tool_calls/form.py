"""How a family of models writes its reasoning and tool calls."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from headrace.contracts.tokenizer import Message
from headrace.text.grammar.rules import Rules
from headrace.text.grammar.schemas import Schema
from headrace.text.markup import EMPTY, NOTHING, SPACE, Markup
from headrace.text.tool_calls.reader import Emit, Parsing, Reader

_THINK, _END_THINK = Markup("<think>"), Markup("</think>")


class Notation(Protocol):
    """How a tool call's arguments are written."""

    @property
    def markers(self) -> set[str]: ...

    def write(self, arguments: Mapping[str, Any]) -> str: ...

    def parse(self, reader: Reader, schema: Schema, emit: Emit) -> Parsing[None]:
        """Emits the arguments as a JSON object, which stays incomplete if the text does."""

    def grammar(self, rules: Rules, schema: Schema) -> str: ...


@dataclass(frozen=True, kw_only=True)
class Form:
    """A tool call is: opener, head, arguments, tail, closing. This drives both the parser and the grammar."""

    sign: str  # A pattern that is found in the family's chat templates.
    opener: Markup
    leading_opener: Markup = NOTHING  # Counts only at the start of an answer, and before a declared tool's head.
    head: Markup
    arguments: Notation
    tail: Markup = EMPTY
    separator: Markup = NOTHING  # If set, several calls can share one opener and one closing.
    closing: Markup = EMPTY
    end_marker: str = ""  # Ends the turn after the calls, though a checkpoint may not list it as an end token.
    reasoning_start: Markup = _THINK
    reasoning_end: Markup = _END_THINK
    dropped: Markup = NOTHING  # Stands around content, and is no part of it.

    # What the family's templates expect of a chat.
    takes_one_call: bool = False  # In each message.
    takes_tools_in_system: bool = False  # As JSON text, in the system message's `tools`.
    thinking_variable: str = "enable_thinking"
    adapt: Callable[[Message], Message] = dict

    def write(self, calls: Iterable[tuple[str, Mapping[str, Any]]]) -> str:
        """Renders (name, arguments) pairs as the model would write them."""
        opener, closing = (self.leading_opener | self.opener).write(), self.closing.write()
        between = self.separator.write() if self.separator else f"{closing}\n{self.opener.write()}"
        texts = (self.head.write(name) + self.arguments.write(values) + self.tail.write() for name, values in calls)
        return opener + between.join(texts) + closing

    @cached_property
    def call_markers(self) -> set[str]:
        parts = self.opener | self.leading_opener | self.head | self.tail | self.separator | self.closing
        return parts.markers | self.arguments.markers

    @cached_property
    def first_head(self) -> Markup:
        return SPACE + (self.leading_opener | self.opener) + self.head

    @cached_property
    def later_head(self) -> Markup:
        return SPACE + self.opener + self.head

    @cached_property
    def next_head(self) -> Markup:
        return self.separator + self.head
