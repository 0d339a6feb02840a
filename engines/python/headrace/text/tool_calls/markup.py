"""The marks with which chat models set reasoning and function calls apart from their text."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

from headrace.text.request import Chat, Tools

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class CallForm:
    """Calls are: opener, lead, then each one's head, arguments and tail with `between` between them, then closing.

    A mark that may be a special token is a string of its own.
    """

    opener: str  # If empty, calls can come only at the start of an answer.
    lead: str
    head: tuple[str, ...]  # With NAME for the function's.
    tail: str
    between: tuple[str, ...]
    closing: tuple[str, ...] = ()
    other_marks: tuple[str, ...] = ()  # That models also write.

    @cached_property
    def marks(self) -> tuple[str, ...]:
        """What may stand around and between calls."""
        every = (self.opener, self.lead, *self.between, *self.closing, *self.other_marks)
        return tuple(filter(None, {each.strip() for each in every}))

    def head_for(self, name: str) -> list[str]:
        return [each.replace("NAME", name) for each in self.head]

    def write(self, calls: Iterable[tuple[str, object]]) -> str:
        """Each is a name with its arguments."""
        texts = (
            "".join([*self.head_for(name), json.dumps(given, ensure_ascii=False), self.tail]) for name, given in calls
        )
        return "".join([self.opener, self.lead, "".join(self.between).join(texts), *self.closing])


_HEAD = ('{"name": "NAME", "arguments": ',)
_END = ("\n", "</tool_call>")
HERMES = CallForm("<tool_call>", "\n", _HEAD, "}", (*_END, "\n", "<tool_call>", "\n"), _END)
LLAMA = CallForm("", "", ('{"name": "NAME", "parameters": ',), "}", ("; ",), other_marks=("<|python_tag|>",))
MISTRAL = CallForm("[TOOL_CALLS]", "[", _HEAD, "}", (", ",), ("]",))
MISTRAL_NAMED = CallForm(
    "[TOOL_CALLS]", "", ("NAME", "[ARGS]"), "", ("[TOOL_CALLS]",), other_marks=("[ARGS]", "[CALL_ID]")
)


def own_call_form(template: str) -> CallForm | None:
    if "[TOOL_CALLS]" in template:
        return MISTRAL_NAMED if "[ARGS]" in template else MISTRAL
    if "<tool_call>" in template:
        return None if "<function=" in template or "<arg_key>" in template else HERMES  # Those are XML inside.
    is_llama = "<|python_tag|>" in template or ("<|start_header_id|>" in template and "tool" in template)
    return LLAMA if is_llama else None


class Thinking(Enum):
    """How an answer may begin."""

    UNEXPECTED = 0
    POSSIBLE = 1
    BEGUN = 2  # By the prompt.


@dataclass(frozen=True, slots=True)
class Markup:
    """What to expect in the answer to one chat."""

    thinking: Thinking
    form: CallForm
    tools: Tools

    @property
    def marks(self) -> tuple[str, ...]:
        thoughts = () if self.thinking is Thinking.UNEXPECTED else (THINK, END_THINK)
        return (*thoughts, *(self.form.marks if self.tools.functions else ()))


def markup_of(chat: Chat, rendered: str, template: str) -> Markup:
    end = rendered.rstrip()
    thinking = Thinking.BEGUN if end.endswith(THINK) else Thinking.POSSIBLE
    is_over = end.endswith(END_THINK) or (
        thinking is Thinking.POSSIBLE and chat.variables.get("continue_final_message")
    )
    if is_over or not (THINK in template or END_THINK in template):
        thinking = Thinking.UNEXPECTED
    return Markup(thinking, own_call_form(template) or HERMES, chat.tools)
