"""Gemma 4: objects with bare keys, whose strings stand between two tokens and need no escapes."""

from headrace.text.grammar.values import Style
from headrace.text.markup import Markup
from headrace.text.tool_calls.form import Form
from headrace.text.tool_calls.notations.literals import Literals

_KEY = Markup("$name:~")

GEMMA_4 = Form(
    sign=r"<\|tool_call>",
    opener=Markup("<|tool_call>"),
    head=Markup("call:$name{~"),
    arguments=Literals(_KEY, "}", Style(_KEY, raw_quote='<|"|>')),
    closing=Markup("~<tool_call|>"),
    end_marker="<|tool_response>",
    reasoning_start=Markup("<|channel>thought"),
    reasoning_end=Markup("<channel|>"),
)
