"""Renders a conversation, keeping its system text under templates that have no place for it."""

from collections.abc import Sequence
from contextlib import suppress

from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.tokenizer import Message, Tokenizer
from headrace.text.request import Chat
from headrace.text.tool_prompt import with_tools

_MARK = "\ue000system\ue000"  # Private-use characters, which neither a template nor a user writes.


def render_chat(tokenizer: Tokenizer, chat: Chat) -> str:
    chat = with_tools(tokenizer, chat)
    messages = chat.messages
    if any(each["role"] == "system" for each in messages) and not _keeps_system_text(tokenizer, chat):
        messages = _fold_system_text(messages)
    return tokenizer.render_chat(messages, chat.variables)


def _keeps_system_text(tokenizer: Tokenizer, chat: Chat) -> bool:
    """Asked of this very conversation: a template may keep one system message and drop a later one."""
    marks = {number: f"{_MARK}{number}." for number, each in enumerate(chat.messages) if each["role"] == "system"}
    marked = [{**each, "content": marks.get(number, each["content"])} for number, each in enumerate(chat.messages)]
    with suppress(InvalidRequestError):
        text = tokenizer.render_chat(marked, chat.variables)
        return all(mark in text for mark in marks.values())
    return False


def _fold_system_text(messages: Sequence[Message]) -> list[Message]:
    texts = [each["content"] for each in messages if each["role"] == "system"]
    others = [each for each in messages if each["role"] != "system"]
    first = next((number for number, each in enumerate(others) if each["role"] == "user"), None)
    if first is None:
        return [{"role": "user", "content": "\n\n".join(texts)}, *others]
    others[first] = {**others[first], "content": "\n\n".join(filter(None, [*texts, others[first]["content"]]))}
    return others
