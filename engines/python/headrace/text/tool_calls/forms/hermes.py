"""Hermes, Qwen2.5, Qwen3, SmolLM3 and Granite 4: a JSON object for each call."""

from headrace.text.markup import Markup
from headrace.text.tool_calls.form import Form
from headrace.text.tool_calls.notations.json_object import JSON_OBJECT

HEAD, TAIL = Markup('~{~"name": "$name", "arguments": '), Markup("~}")

HERMES = Form(
    sign=r"\A(?!.*(<invoke|<tool_calls>)).*<tool_call>",
    opener=Markup("<tool_call>"),
    head=Markup("\n") + HEAD,
    arguments=JSON_OBJECT,
    tail=TAIL,
    closing=Markup("\n</tool_call>"),
)
