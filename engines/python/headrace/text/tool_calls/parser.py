"""A streaming parser that splits what follows a chat model's reasoning into content and tool calls."""

from functools import partial

from headrace.text.markup import NOTHING, SPACE, Markup
from headrace.text.tool_calls.reader import Parsing, Reader
from headrace.text.tool_calls.segments import Kind, Segments
from headrace.text.tool_calls.syntax import OutputSyntax


class AnswerParser:
    """White space beside a marker is dropped. An apparent tool call that names no offered tool is content."""

    is_reasoning = False

    def __init__(self, syntax: OutputSyntax, segments: Segments) -> None:
        self.is_done = False  # Parallel tool calls are off, and the one allowed call is complete.
        self.is_calling = False
        self._form, self._tools, self._schemas = syntax.form, syntax.tools, syntax.schemas
        self._segments = segments
        self._reader = Reader()
        self._parsing = self._parse()

    def push(self, text: str, *, is_last: bool = False) -> None:
        self._reader.push(text, is_last)
        next(self._parsing, None)

    def _parse(self) -> Parsing[None]:
        reader, form = self._reader, self._form
        boundary = (form.opener if self._schemas else NOTHING) | form.dropped
        head, dropped = form.first_head, SPACE + form.dropped
        while not self.is_done and (yield from reader.has_more()):
            if not boundary:
                self._add_content(reader.unread)
                reader.unread = ""
            elif (yield from self._tool_calls(head)) or (dropped and (yield from reader.take(dropped.pattern))):
                yield from reader.take(SPACE.pattern)
            else:  # If a marker comes next, it has just proved to be content.
                skipped = len(reader.unread) - len(reader.unread.lstrip()) + 1
                yield from reader.until(boundary.pattern, self._add_content, strips=True, skipped=skipped)
            head = form.later_head

    def _tool_calls(self, head: Markup) -> Parsing[bool]:
        """Parses the calls after one opener. Consumes nothing, and returns False, if no tool call starts here."""
        if not (self._schemas and (yield from self._tool_call(head))):
            return False
        self.is_done = not self._tools.allows_parallel
        while not self.is_done and (yield from self._tool_call(self._form.next_head)):
            pass
        if not self.is_done:
            yield from self._take_or_end(self._form.closing)
        return True

    def _tool_call(self, head: Markup) -> Parsing[bool]:
        reader = self._reader
        if not (match := (yield from reader.peek(head.pattern))) or match["name"] not in self._schemas:
            return False
        reader.unread = reader.unread[match.end() :]
        self._segments.open(Kind.TOOL_CALL, match["name"])
        emit = partial(self._segments.add, Kind.TOOL_CALL)
        self.is_calling = True
        yield from self._form.arguments.parse(reader, self._schemas[match["name"]], emit)
        yield from self._take_or_end(self._form.tail)
        self.is_calling = False
        return True

    def _take_or_end(self, markup: Markup) -> Parsing[None]:
        """The start of the markup, at the end of an answer that was cut short, is no content."""
        reader = self._reader
        if not (yield from reader.take(markup.pattern)) and markup.pattern.fullmatch(reader.unread, partial=True):
            reader.unread = ""

    def _add_content(self, text: str) -> None:
        if not self._tools.is_required:  # Otherwise apparent content can only be a truncated tool call.
            self._segments.add(Kind.CONTENT, text)
