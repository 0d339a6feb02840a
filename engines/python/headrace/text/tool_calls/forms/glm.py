"""GLM-4.5 and later: a pair of tags for each key, and one for its value."""

from headrace.text.markup import Markup
from headrace.text.tool_calls.form import Form
from headrace.text.tool_calls.notations.tags import Tags

GLM = Form(
    sign="<arg_key>",
    opener=Markup("<tool_call>"),
    head=Markup("~$name"),
    arguments=Tags(Markup("~<arg_key>$name</arg_key>~<arg_value>"), "</arg_value>"),
    closing=Markup("~</tool_call>"),
    end_marker="<|observation|>",
)
