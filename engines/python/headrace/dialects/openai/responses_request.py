"""Reads a request in the schema of OpenAI's Responses API."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from headrace.contracts.errors import InvalidRequestError
from headrace.dialects.formats import ResponseFormat
from headrace.dialects.media import ContentPart, Media, joined
from headrace.dialects.messages import template_variables
from headrace.dialects.openai.responses_tools import Tool
from headrace.dialects.parameters import NumTopLogprobs, Parameters, Positive
from headrace.dialects.parsing import quote
from headrace.dialects.tools import ToolChoice, check_arguments, choose_tools, earlier_tool_call, full_name
from headrace.text.request import Chat, ToolDefinition

_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "refusal")
_ASSISTANT_TEXT_KEYS = {"content", "reasoning_content"}
_OF_A_HOSTED_TOOL = re.compile(r"\w+_(call|output)|mcp_\w+")


class Item(Struct, omit_defaults=True):
    type: str | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | list[ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] = ""
    input: str = ""
    output: str | list[ContentPart] | dict[str, Any] | None = None


class _Text(Struct):
    format: ResponseFormat | None = None


class _Reasoning(Struct):
    effort: str | None = None


class Fields(Parameters, kw_only=True):
    input: str | Annotated[list[Item], Meta(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Positive | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_logprobs: NumTopLogprobs = 0
    include: list[str] = []
    stream: bool = False
    store: bool = True
    previous_response_id: str | None = None
    tools: list[Tool] = []
    tool_choice: str | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: _Text = field(default_factory=_Text)
    reasoning: _Reasoning = field(default_factory=_Reasoning)
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def items(self) -> list[Item]:
        return [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    def chat(self, items: Sequence[Item], offered: Sequence[ToolDefinition]) -> Chat:
        messages: list[dict[str, Any]] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        check_arguments((item.arguments for item in items), "input")
        media = Media("input")
        for item in items:
            _add(item, messages, media)
        for answer in (message for message in messages if message["role"] == "assistant"):
            answer |= {key: "\n".join(filter(None, answer[key])) for key in answer.keys() & _ASSISTANT_TEXT_KEYS}
        if not messages:
            raise InvalidRequestError("`input` has no message.", "input")
        variables = template_variables(True, False, self.reasoning.effort, self.chat_template_kwargs)
        return Chat(
            messages, variables, choose_tools(offered, self.tool_choice, self.parallel_tool_calls), media.images
        )


def _add(item: Item, messages: list[dict[str, Any]], media: Media) -> None:
    """Merges an assistant turn's items into one message. The texts stay lists, which the caller joins once."""
    if item.type in ("function_call_output", "custom_tool_call_output") and not isinstance(item.output, dict):
        content = _joined(item.output, media, is_tool_result=True)
        messages.append({"role": "tool", "tool_call_id": item.call_id or "", "content": content})
        return
    if item.type not in (None, "message", "reasoning", "function_call", "custom_tool_call"):
        if _OF_A_HOSTED_TOOL.fullmatch(item.type or "") and item.type != "function_call_output":
            return
        raise InvalidRequestError(f"`input` has an item of type {quote(item.type)} that cannot be read.", "input")
    if item.type in (None, "message") and (item.role is None or item.content is None):
        raise InvalidRequestError("A message in `input` needs a `role` and a `content`.", "input")
    if item.role and item.role != "assistant":
        messages.append({"role": "user" if item.role == "user" else "system", "content": _joined(item.content, media)})
        return
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": []})
    if item.type in ("function_call", "custom_tool_call"):
        arguments = item.arguments if item.type == "function_call" else {"input": item.input}
        call = earlier_tool_call(item.call_id or "", full_name(item.namespace, item.name), arguments)
        messages[-1].setdefault("tool_calls", []).append(call)
    else:
        key = "reasoning_content" if item.type == "reasoning" else "content"
        messages[-1].setdefault(key, []).append(_joined(item.content, media))


def _joined(content: str | list[ContentPart] | None, media: Media, is_tool_result: bool = False) -> str:
    if not isinstance(content, list):
        return content or ""
    return joined(
        part.text or part.refusal or "" if part.type in _TEXT_PARTS else media.text_of(part, is_tool_result)
        for part in content
    )
