"""Phi-4-mini: a JSON list of calls."""

from headrace.text.markup import Markup
from headrace.text.tool_calls.form import Form
from headrace.text.tool_calls.forms.hermes import HEAD, TAIL
from headrace.text.tool_calls.notations.json_object import JSON_OBJECT

PHI = Form(
    sign=r"<\|/tool\|>",
    opener=Markup("<|tool_call|>~[", "functools["),
    head=HEAD,
    arguments=JSON_OBJECT,
    tail=TAIL,
    separator=Markup("~, "),
    closing=Markup("~]<|/tool_call|>", "~]"),
    takes_tools_in_system=True,
)
