"""A streaming parser for the reasoning with which an output may begin."""

from headrace.text.markup import SPACE
from headrace.text.tool_calls.reader import Emit, Parsing, Reader
from headrace.text.tool_calls.syntax import OutputSyntax, Reasoning


class ReasoningParser:
    """White space beside a marker is dropped."""

    def __init__(self, syntax: OutputSyntax, emit: Emit) -> None:
        self.is_reasoning = syntax.reasoning is Reasoning.BEGUN
        self.is_over = syntax.reasoning is Reasoning.UNEXPECTED
        self._reader = Reader()
        self._parsing = self._parse(syntax, emit)

    def push(self, text: str, *, is_last: bool = False) -> tuple[str, str]:
        """Returns the text that it has now consumed, and the text that belongs to the answer."""
        if self.is_over:
            return "", text
        reader = self._reader
        reader.push(text, is_last)
        before = reader.unread
        next(self._parsing, None)
        return before[: len(before) - len(reader.unread)], reader.unread if self.is_over else ""

    def _parse(self, syntax: OutputSyntax, emit: Emit) -> Parsing[None]:
        reader, end = self._reader, syntax.form.reasoning_end
        start, padded_end = (SPACE + syntax.form.reasoning_start).pattern, (SPACE + end).pattern
        while (yield from reader.take(start)) or self.is_reasoning:
            self.is_reasoning = True
            yield from reader.take(SPACE.pattern)
            yield from reader.until(end.pattern, emit, strips=True)
            self.is_reasoning = False
            yield from reader.take(padded_end)
            yield from reader.take(SPACE.pattern)
        self.is_over = True
