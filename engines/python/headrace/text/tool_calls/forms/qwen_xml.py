"""Qwen3.5, Qwen3-Coder and Nemotron 3: XML tags, with each value on lines of its own."""

from headrace.text.markup import Markup
from headrace.text.tool_calls.form import Form
from headrace.text.tool_calls.notations.tags import Tags

QWEN_XML = Form(
    sign=r"\A(?=.*<tool_call>).*<parameter=",
    opener=Markup("<tool_call>"),
    head=Markup("\n<function=$name>"),
    arguments=Tags(Markup("\n<parameter=$name>"), "</parameter>", padding="\n"),
    tail=Markup("\n</function>"),
    closing=Markup("\n</tool_call>"),
)
