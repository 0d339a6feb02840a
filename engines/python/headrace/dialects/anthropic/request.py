"""Reads a request in the schema of Anthropic's Messages API."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct, field

from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.tokenizer import Message
from headrace.dialects.anthropic.blocks import system_text, text_of
from headrace.dialects.formats import ResponseFormat
from headrace.dialects.media import Media
from headrace.dialects.messages import template_variables
from headrace.dialects.parameters import Count, Parameters, Stops
from headrace.dialects.parsing import read_fields
from headrace.dialects.tools import ToolChoice, ToolName, choose_tools, earlier_tool_call
from headrace.text.request import Chat, ToolDefinition

T = TypeVar("T", bound=Struct)

_NOT_CONTENT = ("tool_result", "tool_use", "thinking", "redacted_thinking")


class _Block(Struct):
    """The fields of the blocks that are more than text."""

    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    is_error: bool | None = None


class _Result(Struct):
    content: str | list[dict[str, Any]] = ""


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[dict[str, Any]]


class _Tool(Struct):
    name: ToolName
    type: Literal["custom"] | None = None  # Other types run on Anthropic's servers, or are trained into its models.
    description: str | None = None
    input_schema: dict[str, Any] = {}
    strict: bool | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: str = "disabled"
    budget_tokens: Count | None = None


class _OutputConfig(Struct):
    format: ResponseFormat | None = None
    effort: str | None = None


class AnthropicConversation(Struct, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    system: str | list[dict[str, Any]] = ""
    tools: list[_Tool] = []
    tool_choice: _ToolChoice = field(default_factory=_ToolChoice)
    thinking: _Thinking = field(default_factory=_Thinking)
    output_config: _OutputConfig = field(default_factory=_OutputConfig)
    chat_template_kwargs: dict[str, Any] = {}

    def chat(self) -> Chat:
        """A last message from the assistant is continued."""
        media = Media("messages")
        system = system_text(self.system, media)
        messages: list[Message] = [{"role": "system", "content": system}] if system else []
        messages += [plain for message in self.messages for plain in _template_messages(message, media)]
        continues = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        if continues and not messages[-1]["content"]:
            messages, continues = messages[:-1] or messages, False
        own = {"enable_thinking": self.thinking.type != "disabled", **self.chat_template_kwargs}
        offered = [ToolDefinition(t.name, t.description or "", t.input_schema, bool(t.strict)) for t in self.tools]
        asked = self.tool_choice
        choice = (
            ToolChoice(name=asked.name) if asked.type == "tool" else "required" if asked.type == "any" else asked.type
        )
        tools = choose_tools(offered, choice, not asked.disable_parallel_tool_use)
        variables = template_variables(not continues, continues, self.output_config.effort, own)
        return Chat(messages, variables, tools, media.images)


class AnthropicFields(Parameters, kw_only=True):
    max_tokens: Count
    temperature: Annotated[float, Meta(ge=0, le=1)] | None = None
    stop_sequences: Stops = []
    stream: bool = False
    output_format: ResponseFormat | None = None  # The older name of `output_config.format`.


def _template_messages(message: _Message, media: Media) -> Iterator[Message]:
    given = [{"type": "text", "text": message.content}] if isinstance(message.content, str) else message.content
    blocks = [_read(block, _Block) for block in given]
    pairs = list(zip(blocks, given, strict=True))
    results = [(block, _read(raw, _Result).content) for block, raw in pairs if block.type == "tool_result"]
    calls = [earlier_tool_call(block.id, block.name, block.input) for block in blocks if block.type == "tool_use"]
    if (calls and message.role != "assistant") or (results and message.role != "user"):
        raise InvalidRequestError("In `messages` a tool_use is the assistant's, and its result the user's.", "messages")
    for result, content in results:
        text = ("Error: " if result.is_error else "") + text_of(content, media, is_tool_result=True)
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": text}
    texts = [raw for block, raw in pairs if block.type not in _NOT_CONTENT]
    extras = {"tool_calls": calls, "reasoning_content": "".join(block.thinking for block in blocks)}
    if texts or not results:
        yield {"role": message.role, "content": text_of(texts, media), **{k: v for k, v in extras.items() if v}}


def _read(block: dict[str, Any], kind: type[T]) -> T:
    try:
        return read_fields(block, kind)
    except InvalidRequestError as error:
        raise InvalidRequestError(f"In a content block of `messages`: {error}", "messages") from error
