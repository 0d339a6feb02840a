"""Reads OpenAI's chat messages into the dicts that chat templates take."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from headrace.contracts.errors import InvalidRequestError
from headrace.dialects.media import ContentPart, Media, joined
from headrace.dialects.parameters import listed
from headrace.dialects.parsing import read_fields
from headrace.dialects.tools import ToolFields, check_arguments, earlier_tool_call
from headrace.text.request import Chat

# Arguments of `apply_chat_template` itself, which a client must not reach through the template's variables.
_RESERVED = frozenset(
    [
        "conversation",
        "messages",
        "chat_template",
        "tools",
        "tokenize",
        "padding",
        "truncation",
        "max_length",
        "return_tensors",
        "return_dict",
        "return_assistant_tokens_mask",
        "tokenizer_kwargs",
    ]
)


class _FunctionCall(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _ToolCall(Struct):
    function: _FunctionCall
    id: str | int | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[_ToolCall] | None = None
    function_call: _FunctionCall | None = None


class Conversation(ToolFields, kw_only=True):
    messages: _Message | Annotated[list[_Message], Meta(min_length=1)]
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    tool_prompt: str = ""  # TGI's: appended to the last message, if there are tools.


def read_chat(fields: dict[str, Any], is_tgi: bool = False) -> Chat:
    """TGI continues a final assistant message. TGI's clients are also recognised by `"model": "tgi"`."""
    given = read_fields(fields, Conversation)
    if given.add_generation_prompt and given.continue_final_message:
        message = "`add_generation_prompt` and `continue_final_message` cannot both be true."
        raise InvalidRequestError(message, "continue_final_message")
    calls = (call for message in listed(given.messages) for call in _tool_calls(message))
    check_arguments((call.function.arguments for call in calls), "messages")
    media = Media("messages")
    messages, tools = [_template_message(message, media) for message in listed(given.messages)], given.read_tools()
    last, continues = messages[-1], bool(given.continue_final_message)
    if given.continue_final_message is given.add_generation_prompt is None and (is_tgi or fields.get("model") == "tgi"):
        continues = last["role"] == "assistant" and bool(last["content"]) and "tool_calls" not in last
    if given.tool_prompt and tools.offered:
        last["content"] += "\n" + given.tool_prompt
    opens_turn = given.add_generation_prompt is not False and not continues
    variables = template_variables(opens_turn, continues, given.reasoning_effort, given.chat_template_kwargs)
    return Chat(messages, variables, tools, media.images)


def template_variables(opens_turn: bool, continues: bool, effort: str | None, own: dict[str, Any]) -> dict[str, Any]:
    if reserved := _RESERVED & own.keys():
        raise InvalidRequestError(f"`chat_template_kwargs` may not set {min(reserved)}.", "chat_template_kwargs")
    reasoning = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
    return {"add_generation_prompt": opens_turn, "continue_final_message": continues, **reasoning, **own}


def _template_message(message: _Message, media: Media) -> dict[str, Any]:
    if message.content is None and message.role != "assistant":
        raise InvalidRequestError(f"A {message.role} message in `messages` has no `content`.", "messages")
    content, is_result = message.content, message.role in ("tool", "function")
    content = joined(_text(part, is_result, media) for part in content) if isinstance(content, list) else content
    calls = _tool_calls(message)
    extras = {
        "name": message.name,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_call_id": message.tool_call_id,
        "tool_calls": [earlier_tool_call(str(c.id or ""), c.function.name, c.function.arguments or {}) for c in calls],
    }
    role = {"developer": "system", "function": "tool"}.get(message.role, message.role)
    return {"role": role, "content": content or "", **{name: value for name, value in extras.items() if value}}


def _tool_calls(message: _Message) -> list[_ToolCall]:
    return message.tool_calls or ([_ToolCall(message.function_call)] if message.function_call else [])


def _text(part: ContentPart, is_tool_result: bool, media: Media) -> str:
    text = {"text": part.text, "refusal": part.refusal}.get(part.type)
    return media.text_of(part, is_tool_result) if text is None else text
