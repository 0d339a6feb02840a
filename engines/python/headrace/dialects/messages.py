"""Reads OpenAI's chat messages into the form that templates take."""

from typing import Annotated, Any, Literal, NoReturn

from msgspec import Meta, Struct

from headrace.contracts.errors import InvalidRequestError
from headrace.dialects.parameters import listed
from headrace.dialects.parsing import quote, read_fields
from headrace.dialects.tools import ToolFields, check_arguments, earlier_call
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


class Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class _Called(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(Struct):
    function: _Called
    id: str | int | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[Part] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[_Call] | None = None
    function_call: _Called | None = None


class Conversation(ToolFields, kw_only=True):
    messages: _Message | Annotated[list[_Message], Meta(min_length=1)]
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    tool_prompt: str = ""  # TGI's: it follows the last message, if there are tools.


def read_chat(fields: dict[str, Any], is_tgi: bool = False) -> Chat:
    """TGI continues a last message from the assistant. Its clients show themselves by the model that they name."""
    given = read_fields(fields, Conversation)
    if given.add_generation_prompt and given.continue_final_message:
        message = "`add_generation_prompt` and `continue_final_message` cannot both be true."
        raise InvalidRequestError(message, "continue_final_message")
    check_arguments((call.function.arguments for each in listed(given.messages) for call in _calls(each)), "messages")
    messages, tools = [_plain(each) for each in listed(given.messages)], given.read_tools()
    last, continues = messages[-1], bool(given.continue_final_message)
    if given.continue_final_message is given.add_generation_prompt is None and (is_tgi or fields.get("model") == "tgi"):
        continues = last["role"] == "assistant" and bool(last["content"]) and "tool_calls" not in last
    if given.tool_prompt and tools.functions:
        last["content"] += "\n" + given.tool_prompt
    opens_turn = given.add_generation_prompt is not False and not continues
    return Chat(
        messages, template_variables(opens_turn, continues, given.reasoning_effort, given.chat_template_kwargs), tools
    )


def template_variables(opens_turn: bool, continues: bool, effort: str | None, own: dict[str, Any]) -> dict[str, Any]:
    if reserved := _RESERVED & own.keys():
        raise InvalidRequestError(f"`chat_template_kwargs` may not set {min(reserved)}.", "chat_template_kwargs")
    reasoning = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
    return {"add_generation_prompt": opens_turn, "continue_final_message": continues, **reasoning, **own}


def refuse_media(kind: str, field: str) -> NoReturn:
    raise InvalidRequestError(f"`{field}` has a content part of type {quote(kind)}; this model takes only text.", field)


def _plain(message: _Message) -> dict[str, Any]:
    if message.content is None and message.role != "assistant":
        raise InvalidRequestError(f"A {message.role} message in `messages` has no `content`.", "messages")
    content = "\n".join(map(_text, message.content)) if isinstance(message.content, list) else message.content
    calls = _calls(message)
    extras = {
        "name": message.name,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_call_id": message.tool_call_id,
        "tool_calls": [earlier_call(str(e.id or ""), e.function.name, e.function.arguments or {}) for e in calls],
    }
    role = {"developer": "system", "function": "tool"}.get(message.role, message.role)
    return {"role": role, "content": content or "", **{name: value for name, value in extras.items() if value}}


def _calls(message: _Message) -> list[_Call]:
    return message.tool_calls or ([_Call(message.function_call)] if message.function_call else [])


def _text(part: Part) -> str:
    text = {"text": part.text, "refusal": part.refusal}.get(part.type)
    return refuse_media(part.type, "messages") if text is None else text
