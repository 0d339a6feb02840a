"""Mistral: each call by its name, or in older models a JSON list of calls."""

import hashlib
from dataclasses import replace

from headrace.contracts.tokenizer import Message
from headrace.text.markup import Markup
from headrace.text.tool_calls.form import Form
from headrace.text.tool_calls.forms.hermes import HEAD, TAIL
from headrace.text.tool_calls.notations.json_object import JSON_OBJECT


def _with_short_ids(message: Message) -> Message:
    """The templates take only ids of nine letters or digits."""

    def short(call_id: str) -> str:
        return hashlib.sha256(call_id.encode(errors="surrogatepass")).hexdigest()[:9]

    if calls := message.get("tool_calls"):
        return {**message, "tool_calls": [{**call, "id": short(call["id"])} for call in calls]}
    return {**message, "tool_call_id": short(message.get("tool_call_id", ""))} if message["role"] == "tool" else message


MISTRAL = Form(
    sign=r"\[ARGS\]",
    opener=Markup("[TOOL_CALLS]"),
    head=Markup("~$name[ARGS]~", "~$name[CALL_ID]$id[ARGS]~"),
    arguments=JSON_OBJECT,
    reasoning_start=Markup("[THINK]"),
    reasoning_end=Markup("[/THINK]"),
    adapt=_with_short_ids,
)
MISTRAL_LIST = replace(
    MISTRAL,
    sign=r"\[TOOL_CALLS\]",
    opener=Markup("[TOOL_CALLS]~["),
    head=HEAD,
    tail=TAIL | Markup(', "id": "$id"~}'),
    separator=Markup("~, "),
    closing=Markup("~]"),
)
