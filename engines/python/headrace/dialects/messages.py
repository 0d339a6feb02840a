"""Reads OpenAI's chat messages into the form that templates take."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.tokenizer import Message
from headrace.dialects.parsing import quote, read_fields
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


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class _Message(Struct):
    role: Annotated[str, Meta(pattern=r"^(system|developer|user|assistant|tool|function)\Z")]
    content: str | list[_Part] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[Any] | None = None
    function_call: Any = None


class _Conversation(Struct):
    messages: _Message | Annotated[list[_Message], Meta(min_length=1)]
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None


def read_chat(fields: dict[str, Any]) -> Chat:
    given = read_fields(fields, _Conversation)
    if given.add_generation_prompt and given.continue_final_message:
        message = "`add_generation_prompt` and `continue_final_message` cannot both be true."
        raise InvalidRequestError(message, "continue_final_message")
    if reserved := _RESERVED & given.chat_template_kwargs.keys():
        raise InvalidRequestError(f"`chat_template_kwargs` may not set {min(reserved)}.", "chat_template_kwargs")
    variables = {
        "add_generation_prompt": given.add_generation_prompt is not False and not given.continue_final_message,
        "continue_final_message": given.continue_final_message,
        **({"reasoning_effort": given.reasoning_effort} if given.reasoning_effort else {}),
        **given.chat_template_kwargs,
    }
    messages = given.messages if isinstance(given.messages, list) else [given.messages]
    return Chat([_plain(each) for each in messages], variables)


def _plain(message: _Message) -> Message:
    if message.tool_calls or message.function_call:
        raise InvalidRequestError("`messages` with `tool_calls` are not supported.", "messages")
    if message.content is None and message.role != "assistant":
        raise InvalidRequestError(f"A {message.role} message in `messages` has no `content`.", "messages")
    content = "\n".join(map(_text, message.content)) if isinstance(message.content, list) else message.content
    extras = {name: value for name in ("name", "tool_call_id") if (value := getattr(message, name))}
    role = {"developer": "system", "function": "tool"}.get(message.role, message.role)
    return {"role": role, "content": content or "", **extras}


def _text(part: _Part) -> str:
    text = {"text": part.text, "refusal": part.refusal}.get(part.type)
    if text is None:
        message = f"`messages` has a content part of type {quote(part.type)} with no text; this model takes only text."
        raise InvalidRequestError(message, "messages")
    return text
