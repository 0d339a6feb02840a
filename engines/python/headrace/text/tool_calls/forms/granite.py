"""Granite 3: a JSON list of calls."""

from headrace.text.markup import Markup
from headrace.text.tool_calls.form import Form
from headrace.text.tool_calls.forms.hermes import HEAD, TAIL
from headrace.text.tool_calls.notations.json_object import JSON_OBJECT

GRANITE_3 = Form(
    sign=r"\A(?=.*<\|start_of_role\|>).*<\|tool_call\|>",
    opener=Markup("<|tool_call|>~["),
    head=HEAD,
    arguments=JSON_OBJECT,
    tail=TAIL,
    separator=Markup("~, "),
    closing=Markup("~]"),
    dropped=Markup("<response>", "</response>"),
    thinking_variable="thinking",
)
