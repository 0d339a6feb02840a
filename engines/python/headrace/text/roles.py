"""Rearranges a chat's messages for a template that is strict about roles. Text stays where it stands."""

from collections.abc import Iterable, Sequence
from itertools import groupby, takewhile

from headrace.contracts.tokenizer import Message


def with_one_system_message(messages: Sequence[Message]) -> list[Message]:
    """Joins the leading system messages, and folds each later one into a neighbour."""
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    return [*([_joined(leading, leading[0])] if leading else ()), *without_system_messages(messages[len(leading) :])]


def without_system_messages(messages: Sequence[Message]) -> list[Message]:
    """Their text joins the user's message or tool result that follows, or else the one before."""
    folded: list[Message] = []
    pending: list[Message] = []

    def settle() -> None:
        if pending and folded and folded[-1]["role"] != "assistant":
            folded[-1] = _joined([folded[-1], *pending], folded[-1])
        elif pending:
            folded.append(_joined(pending, {"role": "user"}))

    for message in messages:
        if message["role"] == "system":
            pending.append(message)
            continue
        if message["role"] == "assistant":
            settle()
        elif pending:
            message = _joined([*pending, message], message)
        folded.append(message)
        pending = []
    settle()
    return folded


def alternating(messages: Sequence[Message]) -> list[Message]:
    """Starts with the user, and joins consecutive messages of one role. A user's text after a tool result joins it."""
    turns: list[list[Message]] = []
    for role, run in groupby(messages, key=lambda message: message["role"]):
        if role == "user" and turns and (calls := turns[-1][-1].get("tool_calls")):  # The user has interrupted them.
            turns += [[{"role": "tool", "tool_call_id": call["id"], "content": ""}] for call in calls]
        if role == "user" and turns and turns[-1][0]["role"] == "tool":
            turns[-1] += run
        else:
            turns += [list(run)] if role in ("user", "assistant") else [[message] for message in run]
    joined = [_joined(turn, turn[0]) for turn in turns]
    first = next((number for number, message in enumerate(joined) if message["role"] != "system"), None)
    if first is not None and joined[first]["role"] == "assistant":
        joined.insert(first, {"role": "user", "content": ""})
    return joined


def _joined(messages: Iterable[Message], base: Message) -> Message:
    """`base`, with the content and the tool calls of all the messages."""
    messages = list(messages)
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    content = "\n\n".join(filter(None, (message["content"] for message in messages)))
    return {**base, "content": content, **({"tool_calls": calls} if calls else {})}
