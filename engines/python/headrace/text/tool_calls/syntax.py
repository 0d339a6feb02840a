"""The markers with which chat models set reasoning and tool calls apart from their content."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

from headrace.text.request import Chat, Tools

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class ToolCallFormat:
    """Tool calls are written: opener, list_start, each call's head + arguments + tail joined by separator, closing.

    A marker that may be a special token is a string of its own.
    """

    opener: str  # If empty, tool calls can come only at the start of an answer.
    list_start: str
    head: tuple[str, ...]  # NAME stands for the tool's name.
    tail: str
    separator: tuple[str, ...]
    closing: tuple[str, ...] = ()
    other_markers: tuple[str, ...] = ()  # Optional markers that models may also write.

    @cached_property
    def markers(self) -> tuple[str, ...]:
        """The markers that may appear around and between tool calls."""
        every = (self.opener, self.list_start, *self.separator, *self.closing, *self.other_markers)
        return tuple(filter(None, {marker.strip() for marker in every}))

    def head_for(self, name: str) -> list[str]:
        return [text.replace("NAME", name) for text in self.head]

    def write(self, calls: Iterable[tuple[str, object]]) -> str:
        """Renders (name, arguments) pairs as the model would write them."""
        texts = (
            "".join([*self.head_for(name), json.dumps(arguments, ensure_ascii=False), self.tail])
            for name, arguments in calls
        )
        return "".join([self.opener, self.list_start, "".join(self.separator).join(texts), *self.closing])


_HEAD = ('{"name": "NAME", "arguments": ',)
_END = ("\n", "</tool_call>")
HERMES = ToolCallFormat("<tool_call>", "\n", _HEAD, "}", (*_END, "\n", "<tool_call>", "\n"), _END)
LLAMA = ToolCallFormat("", "", ('{"name": "NAME", "parameters": ',), "}", ("; ",), other_markers=("<|python_tag|>",))
MISTRAL = ToolCallFormat("[TOOL_CALLS]", "[", _HEAD, "}", (", ",), ("]",))
MISTRAL_NAMED = ToolCallFormat(
    "[TOOL_CALLS]", "", ("NAME", "[ARGS]"), "", ("[TOOL_CALLS]",), other_markers=("[ARGS]", "[CALL_ID]")
)


def detect_tool_format(template: str) -> ToolCallFormat | None:
    if "[TOOL_CALLS]" in template:
        return MISTRAL_NAMED if "[ARGS]" in template else MISTRAL
    if "<tool_call>" in template:
        return None if "<function=" in template or "<arg_key>" in template else HERMES  # XML arguments: unsupported.
    is_llama = "<|python_tag|>" in template or ("<|start_header_id|>" in template and "tool" in template)
    return LLAMA if is_llama else None


class Reasoning(Enum):
    """Whether the model's output begins with reasoning."""

    UNEXPECTED = 0
    POSSIBLE = 1
    BEGUN = 2  # The prompt ends in <think>.


@dataclass(frozen=True, slots=True)
class OutputSyntax:
    """The reasoning and tool calls to expect in the output for one chat."""

    reasoning: Reasoning
    tool_format: ToolCallFormat
    tools: Tools

    @property
    def markers(self) -> tuple[str, ...]:
        think_tags = () if self.reasoning is Reasoning.UNEXPECTED else (THINK, END_THINK)
        return (*think_tags, *(self.tool_format.markers if self.tools.offered else ()))


def output_syntax_of(chat: Chat, rendered: str, template: str) -> OutputSyntax:
    end = rendered.rstrip()
    reasoning = Reasoning.BEGUN if end.endswith(THINK) else Reasoning.POSSIBLE
    is_over = end.endswith(END_THINK) or (
        reasoning is Reasoning.POSSIBLE and chat.variables.get("continue_final_message")
    )
    if is_over or not (THINK in template or END_THINK in template):
        reasoning = Reasoning.UNEXPECTED
    return OutputSyntax(reasoning, detect_tool_format(template) or HERMES, chat.tools)
