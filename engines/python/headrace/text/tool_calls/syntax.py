"""What to expect in the output for one chat."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any

from headrace.contracts.tokenizer import Tokenizer
from headrace.text.escaping import unescaped
from headrace.text.grammar.schemas import Schema
from headrace.text.grammar.simplify import schemas_of
from headrace.text.request import Chat, Tools
from headrace.text.tool_calls.form import Form
from headrace.text.tool_calls.forms import FALLBACK, detect_form, reasons_in


class Reasoning(Enum):
    """Whether the model's output begins with reasoning."""

    UNEXPECTED = 0
    POSSIBLE = 1
    BEGUN = 2  # The prompt has opened it.


@dataclass(frozen=True)
class OutputSyntax:
    reasoning: Reasoning
    form: Form
    tools: Tools
    schemas: Mapping[str, Schema]  # Of each tool's arguments.
    response_template: Mapping[str, Any] | None = None  # If set, it parses the output, and the form is unused.
    prompt: str = ""  # For the response template.

    @cached_property
    def markers(self) -> set[str]:
        """The special tokens that the parser has to see."""
        form = self.form
        of_reasoning = (form.reasoning_start | form.reasoning_end).markers
        expected = set() if self.reasoning is Reasoning.UNEXPECTED else of_reasoning
        return expected | form.dropped.markers | (form.call_markers if self.tools.offered else set())


def output_syntax_of(chat: Chat, rendered: str, tokenizer: Tokenizer, is_constrained: bool) -> OutputSyntax:
    """Raises InvalidRequestError if a tool's schema must be enforced, and cannot be."""
    schemas = schemas_of(chat.tools)
    known = detect_form(tokenizer.chat_template)
    if tokenizer.response_template and not (known or is_constrained or chat.tools.is_enforced):
        return OutputSyntax(
            Reasoning.UNEXPECTED, FALLBACK, chat.tools, schemas, tokenizer.response_template, unescaped(rendered)
        )
    form, end = known or FALLBACK, rendered.rstrip()
    reasoning = Reasoning.BEGUN if end.endswith(form.reasoning_start.write()) else Reasoning.POSSIBLE
    is_over = end.endswith(form.reasoning_end.write()) or (
        reasoning is Reasoning.POSSIBLE and chat.variables.get("continue_final_message")
    )
    if is_over or not reasons_in(form, tokenizer.chat_template):
        reasoning = Reasoning.UNEXPECTED
    return OutputSyntax(reasoning, form, chat.tools, schemas)
