"""Puts tool definitions, earlier tool calls and their reasoning into a chat, in a way that its template can render."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

from headrace.contracts.tokenizer import Message, Tokenizer
from headrace.text.request import Chat
from headrace.text.tool_calls.form import Form
from headrace.text.tool_calls.forms import FALLBACK, detect_form, reasons_in
from headrace.text.tool_calls.probing import Shown, definition_of, probe


def with_tools(tokenizer: Tokenizer, chat: Chat) -> Chat:
    known, variables = detect_form(tokenizer.chat_template), dict(chat.variables)
    form = known or FALLBACK
    if "enable_thinking" in variables:
        variables.setdefault(form.thinking_variable, variables["enable_thinking"])
    if not (
        chat.tools.offered or any("tool_calls" in message or message["role"] == "tool" for message in chat.messages)
    ):
        return Chat(chat.messages, variables)
    shown = probe(tokenizer) if known or (tokenizer.response_template and not chat.tools.is_enforced) else Shown()
    is_own_message = form.reasoning_end.markers & form.dropped.markers
    fits_content = reasons_in(form, tokenizer.chat_template) and not is_own_message
    history = _with_reasoning(chat.messages, form, shown, fits_content)
    history = _for_template(list(history), form) if shown.calls else _calls_as_text(history, form)
    messages = list(history if shown.results else _results_as_text(history))
    if not (offered := [definition_of(tool) for tool in chat.tools.offered]):
        return Chat(messages, variables)
    if shown.tools:
        return Chat(messages, {**variables, "tools": offered})
    system = messages.pop(0)["content"] if messages[0]["role"] == "system" else ""
    functions = [tool["function"] for tool in offered]
    if form.takes_tools_in_system:
        told = {"content": system, "tools": json.dumps(functions, ensure_ascii=False)}
    else:
        told = {"content": "\n\n".join(filter(None, [system, _describe(functions, form)]))}
    return Chat([{"role": "system", **told}, *messages], variables)


def _describe(functions: list[dict[str, Any]], form: Form) -> str:
    listed = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
    example = form.write([("function_name", {"argument_name": "value"})])
    return f"You can call these functions:\n{listed}\n\nTo call one, answer in exactly this form:\n{example}"


def _with_reasoning(messages: Sequence[Message], form: Form, shown: Shown, fits_content: bool) -> Iterator[Message]:
    """Where the template has no place for it, the reasoning since the user last spoke goes into the content."""
    last_question = max((n for n, message in enumerate(messages) if message["role"] == "user"), default=-1)
    for number, message in enumerate(messages):
        thought = message.get("reasoning_content")
        if thought and shown.reasoning_key:
            yield {**message, shown.reasoning_key: thought}
        elif thought and fits_content and number > last_question and "tool_calls" in message:
            marked = f"{form.reasoning_start.write()}\n{thought}\n{form.reasoning_end.write()}\n{message['content']}"
            yield {key: marked if key == "content" else v for key, v in message.items() if key != "reasoning_content"}
        else:
            yield message


def _for_template(messages: Sequence[Message], form: Form) -> Iterator[Message]:
    """Gives each result its tool's name. If a message may have one call only, each call is followed by its result."""
    names: dict[str, str] = {}
    calls: Sequence[Any] = ()
    waiting: dict[int, Message] = {}  # Calls that were split off, by their place.
    places: dict[str, list[int]] = {}
    for message in messages:
        if message["role"] == "tool" and not calls:  # Its call was cut from the history, so a template may drop it.
            yield from _results_as_text([message])
            continue
        if message["role"] == "tool":
            call_id = message.get("tool_call_id", "")
            if own := places.get(call_id):
                yield form.adapt(waiting.pop(own.pop()))
            yield form.adapt({"name": names[call_id], **message} if call_id in names else message)
            continue
        yield from map(form.adapt, waiting.values())
        calls, waiting, places = message.get("tool_calls", calls if message["role"] == "system" else ()), {}, {}
        if "tool_calls" not in message:
            yield form.adapt(message)
            continue
        names |= {call["id"]: call["function"]["name"] for call in calls}
        if not (form.takes_one_call and calls[1:]):
            yield form.adapt(message)
            continue
        for place, call in enumerate(calls):
            waiting[place] = {**({"role": "assistant", "content": ""} if place else message), "tool_calls": [call]}
        for place in reversed(waiting):
            places.setdefault(calls[place]["id"], []).append(place)
    yield from map(form.adapt, waiting.values())


def _calls_as_text(messages: Iterable[Message], form: Form) -> Iterator[Message]:
    for message in messages:
        functions = (call["function"] for call in message.get("tool_calls", ()))
        if calls := [(function["name"], function["arguments"]) for function in functions]:
            kept = {key: value for key, value in message.items() if key != "tool_calls"}
            message = {**kept, "content": f"{message['content'].rstrip()}\n{form.write(calls)}".lstrip()}
        yield message


def _results_as_text(messages: Iterable[Message]) -> Iterator[Message]:
    """Tool results join the user's next message, so that roles still alternate."""
    wrappers = {"tool": "<tool_response>\n{}\n</tool_response>", "user": "{}"}
    for is_users, run in groupby(messages, key=lambda message: message["role"] in wrappers):
        turn = list(run)
        if is_users and any(message["role"] == "tool" for message in turn):
            texts = (wrappers[message["role"]].format(message["content"]) for message in turn)
            turn = [{"role": "user", "content": "\n".join(texts)}]
        yield from turn
