"""Puts functions, and earlier calls of them, into a conversation in a way that its template can show."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from typing import Any

from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.tokenizer import Message, Tokenizer
from headrace.text.request import Chat, Function
from headrace.text.tool_calls.markup import HERMES, LLAMA, MISTRAL, MISTRAL_NAMED, CallForm, own_call_form


def with_tools(tokenizer: Tokenizer, chat: Chat) -> Chat:
    has_calls = any("tool_calls" in each for each in chat.messages)
    if not (chat.tools.functions or has_calls):
        return chat
    form, (lists_functions, shows_calls) = own_call_form(tokenizer.chat_template) or HERMES, _probe(tokenizer)
    messages = list((_for_template if shows_calls else _as_text)(chat.messages, form))
    if not (functions := [_definition(each) for each in chat.tools.functions]):
        return Chat(messages, chat.variables)
    if lists_functions:
        return Chat(messages, {**chat.variables, "tools": functions})
    system = messages.pop(0)["content"] + "\n\n" if messages[0]["role"] == "system" else ""
    return Chat([{"role": "system", "content": system + _describe(functions, form)}, *messages], chat.variables)


@lru_cache(maxsize=4)
def _probe(tokenizer: Tokenizer) -> tuple[bool, bool]:
    """Whether the template lists functions, and whether it shows calls with their results."""

    def shows(messages: list[Message], *marks: str) -> bool:
        with suppress(InvalidRequestError):
            text = tokenizer.render_chat(messages, {"tools": [_definition(Function("f", "Listed9"))]})
            return all(mark in text for mark in marks)
        return False

    if not own_call_form(tokenizer.chat_template):
        return False, False
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {"a": "Called9"}}}
    question: Message = {"role": "user", "content": "?"}
    asked: Message = {"role": "assistant", "content": "", "tool_calls": [call]}
    result: Message = {"role": "tool", "content": "Answered9", "tool_call_id": call["id"], "name": "f"}
    return shows([question], "Listed9"), shows([question, asked, result], "Called9", "Answered9")


def _definition(function: Function) -> dict[str, Any]:
    parameters = function.parameters or {"type": "object", "properties": {}}
    described = {"name": function.name, "description": function.description, "parameters": parameters}
    return {"type": "function", "function": described}


def _describe(functions: list[dict[str, Any]], form: CallForm) -> str:
    listed = "\n".join(json.dumps(each["function"], ensure_ascii=False) for each in functions)
    example = form.write([("function_name", {"argument_name": "value"})])
    return f"You can call these functions:\n{listed}\n\nTo call one, answer in exactly this form:\n{example}"


def _for_template(messages: Sequence[Message], form: CallForm) -> Iterator[Message]:
    """Llama's templates take one call in a message, and Mistral's take ids of nine letters or digits."""

    def fitting(call_id: str) -> str:
        return hashlib.sha256(call_id.encode()).hexdigest()[:9] if form in (MISTRAL, MISTRAL_NAMED) else call_id

    for message in messages:
        if calls := [{**each, "id": fitting(each["id"])} for each in message.get("tool_calls", ())]:
            groups = [[each] for each in calls] if form is LLAMA else [calls]
            yield from ({**message, "tool_calls": each} for each in groups)
        elif message["role"] == "tool":
            yield {**message, "tool_call_id": fitting(message.get("tool_call_id", ""))}
        else:
            yield message


def _as_text(messages: Sequence[Message], form: CallForm) -> Iterator[Message]:
    """Results become the user's turn, together with what the user says next, so that roles still alternate."""
    for is_users, run in groupby(messages, key=lambda each: each["role"] in ("user", "tool")):
        turn = list(run)
        if is_users and any(each["role"] == "tool" for each in turn):
            wrappers = {"tool": "<tool_response>\n{}\n</tool_response>", "user": "{}"}
            yield {"role": "user", "content": "\n".join(wrappers[e["role"]].format(e["content"]) for e in turn)}
            continue
        for message in turn:
            if calls := [(e["function"]["name"], e["function"]["arguments"]) for e in message.get("tool_calls", ())]:
                message = {"role": "assistant", "content": f"{message['content']}\n{form.write(calls)}".lstrip()}
            yield message
