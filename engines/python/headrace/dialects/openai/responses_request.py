"""Reads a request in the schema of OpenAI's Responses API."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from headrace.contracts.errors import InvalidRequestError
from headrace.dialects.formats import ResponseFormat
from headrace.dialects.messages import ContentPart, refuse_media, template_variables
from headrace.dialects.parameters import NumTopLogprobs, Parameters, Positive
from headrace.dialects.tools import FunctionSpec, ToolChoice, check_arguments, choose_tools, earlier_tool_call
from headrace.text.request import Chat

_TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "refusal")
_ASSISTANT_TEXT_KEYS = {"content", "reasoning_content"}


class _Item(Struct):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | list[ContentPart] | None = None
    call_id: str = ""
    name: str | None = None
    arguments: str = ""
    output: str | list[ContentPart] = ""


class _Tool(FunctionSpec, kw_only=True):
    type: Literal["function"]


class _Text(Struct):
    format: ResponseFormat | None = None


class _Reasoning(Struct):
    effort: str | None = None


class Fields(Parameters, kw_only=True):
    input: str | Annotated[list[_Item], Meta(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Positive | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_logprobs: NumTopLogprobs = 0
    include: list[str] = []
    stream: bool = False
    tools: list[_Tool] = []
    tool_choice: str | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: _Text = field(default_factory=_Text)
    reasoning: _Reasoning = field(default_factory=_Reasoning)
    chat_template_kwargs: dict[str, Any] = {}

    def chat(self) -> Chat:
        messages: list[dict[str, Any]] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        items = [_Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        check_arguments((item.arguments for item in items), "input")
        for item in items:
            _add(item, messages)
        for answer in (message for message in messages if message["role"] == "assistant"):
            answer |= {key: "\n".join(filter(None, answer[key])) for key in answer.keys() & _ASSISTANT_TEXT_KEYS}
        offered = [tool.read() for tool in self.tools]
        variables = template_variables(True, False, self.reasoning.effort, self.chat_template_kwargs)
        return Chat(messages, variables, choose_tools(offered, self.tool_choice, self.parallel_tool_calls))


def _add(item: _Item, messages: list[dict[str, Any]]) -> None:
    """Merges an assistant turn's items into one message. The texts stay lists, which the caller joins once."""
    if item.type == "function_call_output":
        messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _joined(item.output)})
        return
    if item.type in (None, "message") and (item.role is None or item.content is None):
        raise InvalidRequestError("A message in `input` needs a `role` and a `content`.", "input")
    if item.role and item.role != "assistant":
        messages.append({"role": "user" if item.role == "user" else "system", "content": _joined(item.content)})
        return
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": []})
    if item.type == "function_call":
        call = earlier_tool_call(item.call_id, item.name or "", item.arguments)
        messages[-1].setdefault("tool_calls", []).append(call)
    else:
        key = "reasoning_content" if item.type == "reasoning" else "content"
        messages[-1].setdefault(key, []).append(_joined(item.content))


def _joined(content: str | list[ContentPart] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    return "\n".join(
        part.text or part.refusal or "" if part.type in _TEXT_PARTS else refuse_media(part.type, "input")
        for part in content
    )
