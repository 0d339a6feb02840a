"""Renders a conversation with its model's chat template."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.tokenizer import Message, Tokenizer
from headrace.contracts.turns import checkpoint
from headrace.text.escaping import escaping_for, unescaped, with_breaks_restored
from headrace.text.lengths import MAX_CHAT_CHARACTERS, MAX_MESSAGES, check_characters
from headrace.text.request import IMAGE_MARKS, Chat
from headrace.text.roles import alternating, with_one_system_message, without_system_messages
from headrace.text.tool_calls.prompt import with_tools

_MARK = "\ue000message\ue000"  # Private-use characters, which neither a template nor a user writes.
_INDENT = 4


def render_chat(tokenizer: Tokenizer, chat: Chat, field: str = "messages") -> str:
    """The client's text comes back escaped: see escaping.py for how to encode or show the result."""
    _check_size(chat, field)
    escaping = escaping_for(tokenizer)
    if (escaped_chat := escaping.escape(chat)) == chat:
        return _render(tokenizer, chat)
    escaped = with_breaks_restored(_render(tokenizer, escaped_chat))
    with suppress(InvalidRequestError):  # A template may treat escaped text differently, as when it looks for a tag.
        plain = _render(tokenizer, chat)
        if plain != unescaped(escaped) and escaping.control_ids(plain) == escaping.control_ids(escaped):
            return plain
    return escaped


def _check_size(chat: Chat, field: str) -> None:
    """Runs before the template, because rendering cannot be interrupted."""
    if len(chat.messages) > MAX_MESSAGES:
        raise InvalidRequestError(f"`{field}` has {len(chat.messages)} messages; the limit is {MAX_MESSAGES}.", field)
    tools = [[tool.description, tool.parameters] for tool in chat.tools.offered]
    level: list[Any] = [*chat.messages, *tools, chat.variables]
    num_characters = depth = 0
    while level:  # A template may write any of these values as indented JSON.
        num_characters += sum(len(value) for value in level if isinstance(value, str)) + _INDENT * depth * len(level)
        check_characters(num_characters, MAX_CHAT_CHARACTERS, field)
        level, depth = [member for value in level for member in _members(value)], depth + 1


def _members(value: Any) -> Sequence[Any]:
    if isinstance(value, Mapping):
        return [*value, *value.values()]
    return value if isinstance(value, list) else ()


def _render(tokenizer: Tokenizer, chat: Chat) -> str:
    """Under a template that would refuse, drop or move system messages, folds them into their neighbours."""
    checkpoint()
    chat = with_tools(tokenizer, chat)
    messages = chat.messages
    for fold in (with_one_system_message, without_system_messages):
        if _keeps_system_text(tokenizer, messages, chat.variables):
            break
        messages = fold(messages)
    return _apply_template(tokenizer, messages, chat.variables)


def _apply_template(tokenizer: Tokenizer, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
    try:
        return tokenizer.render_chat([*map(_with_image_parts, messages)], variables)
    except InvalidRequestError:
        if (repaired := alternating(messages)) == messages:
            raise
        return tokenizer.render_chat([*map(_with_image_parts, repaired)], variables)


def _with_image_parts(message: Message) -> Message:
    """Templates take a user's images as parts of the content. Few take them elsewhere, so other marks stay."""
    if message["role"] != "user" or len(texts := IMAGE_MARKS.split(message["content"])) == 1:
        return message
    parts = [part for text in texts for part in ({"type": "image"}, {"type": "text", "text": text})]
    return {**message, "content": [part for part in parts[1:] if part.get("text") != ""]}


def _keeps_system_text(tokenizer: Tokenizer, messages: Sequence[Message], variables: Mapping[str, Any]) -> bool:
    """Probes with this very chat, because a template may keep one system message and drop a later one."""
    roles = [message["role"] for message in messages]
    if not (systems := [number for number, role in enumerate(roles) if role == "system"]):
        return True
    question = roles.index("user") if "user" in roles else len(roles)
    marked = [
        {**message, "content": f"{_MARK}{number}."} if message["role"] == "system" or number == question else message
        for number, message in enumerate(messages)
    ]
    with suppress(InvalidRequestError):
        found = re.finditer(rf"{_MARK}(\d+)\.", _apply_template(tokenizer, marked, variables))
        places = {int(match[1]): match.start() for match in found}
        return all(n in places and (n < question or places[n] > places.get(question, -1)) for n in systems)
    return False
