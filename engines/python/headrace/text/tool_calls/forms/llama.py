"""Llama 3: the answer itself is a JSON object."""

from headrace.text.markup import Markup
from headrace.text.tool_calls.form import Form
from headrace.text.tool_calls.notations.json_object import JSON_OBJECT

_START = Markup("~{~", '~{~"type": "function", ')

LLAMA = Form(
    sign=r"\A(?!.*>>>)(?!.*<function=)(?=.*<\|python_tag\|>|(?=.*<\|start_header_id\|>).*tool)",
    opener=Markup("<|python_tag|>"),
    leading_opener=Markup(""),
    head=_START + Markup('"name": "$name", ') + Markup('"parameters": ', '"arguments": '),
    arguments=JSON_OBJECT,
    tail=Markup("~}"),
    separator=Markup("; "),
    takes_one_call=True,
)
