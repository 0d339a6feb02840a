"""Puts tool definitions and earlier tool calls into a chat, in a way that its template can render."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from typing import Any

from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.tokenizer import Message, Tokenizer
from headrace.text.request import Chat, ToolDefinition
from headrace.text.tool_calls.syntax import HERMES, LLAMA, MISTRAL, MISTRAL_NAMED, ToolCallFormat, detect_tool_format


def with_tools(tokenizer: Tokenizer, chat: Chat) -> Chat:
    has_tool_calls = any("tool_calls" in message for message in chat.messages)
    if not (chat.tools.offered or has_tool_calls):
        return chat
    tool_format = detect_tool_format(tokenizer.chat_template) or HERMES
    shows_tools, shows_tool_calls = _probe(tokenizer)
    messages = list((_for_template if shows_tool_calls else _as_text)(chat.messages, tool_format))
    if not (offered := [_definition(tool) for tool in chat.tools.offered]):
        return Chat(messages, chat.variables)
    if shows_tools:
        return Chat(messages, {**chat.variables, "tools": offered})
    system = messages.pop(0)["content"] + "\n\n" if messages[0]["role"] == "system" else ""
    return Chat([{"role": "system", "content": system + _describe(offered, tool_format)}, *messages], chat.variables)


@lru_cache(maxsize=4)
def _probe(tokenizer: Tokenizer) -> tuple[bool, bool]:
    """Whether the template renders tool definitions, and whether it renders tool calls with their results."""

    def shows(messages: list[Message], *markers: str) -> bool:
        with suppress(InvalidRequestError):
            text = tokenizer.render_chat(messages, {"tools": [_definition(ToolDefinition("f", "Listed9"))]})
            return all(marker in text for marker in markers)
        return False

    if not detect_tool_format(tokenizer.chat_template):
        return False, False
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {"a": "Called9"}}}
    question: Message = {"role": "user", "content": "?"}
    asked: Message = {"role": "assistant", "content": "", "tool_calls": [call]}
    result: Message = {"role": "tool", "content": "Answered9", "tool_call_id": call["id"], "name": "f"}
    return shows([question], "Listed9"), shows([question, asked, result], "Called9", "Answered9")


def _definition(tool: ToolDefinition) -> dict[str, Any]:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    described = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": described}


def _describe(offered: list[dict[str, Any]], tool_format: ToolCallFormat) -> str:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in offered)
    example = tool_format.write([("function_name", {"argument_name": "value"})])
    return f"You can call these functions:\n{listed}\n\nTo call one, answer in exactly this form:\n{example}"


def _for_template(messages: Sequence[Message], tool_format: ToolCallFormat) -> Iterator[Message]:
    """Llama's templates take one tool call per message, and Mistral's take ids of nine letters or digits."""

    def valid_id(call_id: str) -> str:
        return hashlib.sha256(call_id.encode()).hexdigest()[:9] if tool_format in (MISTRAL, MISTRAL_NAMED) else call_id

    for message in messages:
        if calls := [{**call, "id": valid_id(call["id"])} for call in message.get("tool_calls", ())]:
            groups = [[call] for call in calls] if tool_format is LLAMA else [calls]
            yield from ({**message, "tool_calls": group} for group in groups)
        elif message["role"] == "tool":
            yield {**message, "tool_call_id": valid_id(message.get("tool_call_id", ""))}
        else:
            yield message


def _as_text(messages: Sequence[Message], tool_format: ToolCallFormat) -> Iterator[Message]:
    """For templates without tool support. Tool results join the user's next message, so that roles still alternate."""
    for is_users, run in groupby(messages, key=lambda message: message["role"] in ("user", "tool")):
        turn = list(run)
        if is_users and any(message["role"] == "tool" for message in turn):
            wrappers = {"tool": "<tool_response>\n{}\n</tool_response>", "user": "{}"}
            texts = (wrappers[message["role"]].format(message["content"]) for message in turn)
            yield {"role": "user", "content": "\n".join(texts)}
            continue
        for message in turn:
            functions = (call["function"] for call in message.get("tool_calls", ()))
            if calls := [(function["name"], function["arguments"]) for function in functions]:
                message = {"role": "assistant", "content": f"{message['content']}\n{tool_format.write(calls)}".lstrip()}
            yield message
