"""LFM2: a list of Python calls."""

from headrace.text.grammar.values import Style
from headrace.text.markup import Markup
from headrace.text.tool_calls.form import Form
from headrace.text.tool_calls.notations.literals import Literals

LFM_2 = Form(
    sign=r"<\|tool_call_start\|>|List of tools: ",
    opener=Markup("<|tool_call_start|>~["),
    head=Markup("~$name(~"),
    arguments=Literals(Markup("$name~=~"), ")", Style(Markup('"$name": ', "'$name': "))),
    separator=Markup("~, "),
    closing=Markup("~]~<|tool_call_end|>"),
)
