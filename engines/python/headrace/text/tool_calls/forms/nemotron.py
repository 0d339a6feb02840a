"""Nemotron Nano 2: a JSON list of calls."""

from headrace.text.markup import Markup
from headrace.text.tool_calls.form import Form
from headrace.text.tool_calls.forms.hermes import HEAD, TAIL
from headrace.text.tool_calls.notations.json_object import JSON_OBJECT

NEMOTRON_2 = Form(
    sign="<TOOLCALL>",
    opener=Markup("<TOOLCALL>~["),
    head=HEAD,
    arguments=JSON_OBJECT,
    tail=TAIL,
    separator=Markup("~, "),
    closing=Markup("~]~</TOOLCALL>"),
)
