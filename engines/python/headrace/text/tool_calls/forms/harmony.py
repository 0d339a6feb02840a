"""gpt-oss: a series of messages, each with a header that names its channel, and for a tool call its recipient."""

from headrace.contracts.tokenizer import Message
from headrace.text.markup import Markup
from headrace.text.tool_calls.form import Form
from headrace.text.tool_calls.notations.json_object import JSON_OBJECT

_NEXT = "<|start|>assistant"
_BEFORE_TYPE = Markup("$name", "$name<|channel|>commentary", "$name<|channel|>analysis")
_TYPE = Markup(" <|constrain|>json", "")


def _with_one_text(message: Message) -> Message:
    """Beside a tool call, the template takes content or reasoning, but not both."""
    if not (message.get("tool_calls") and message.get("thinking")):
        return message
    return {**message, "content": "", "thinking": f"{message['thinking']}\n\n{message['content']}".strip()}


HARMONY = Form(
    sign=r"<\|channel\|>",
    opener=Markup("<|channel|>commentary", "<|channel|>analysis", _NEXT) + Markup(" to=functions."),
    leading_opener=Markup(" to=functions."),
    head=(_BEFORE_TYPE + _TYPE | Markup("$name<|channel|>commentary json")) + Markup("<|message|>~"),
    arguments=JSON_OBJECT,
    end_marker="<|call|>",
    reasoning_start=Markup("", _NEXT) + Markup("<|channel|>analysis<|message|>"),
    reasoning_end=Markup("<|end|>"),
    dropped=Markup(_NEXT, "<|channel|>final<|message|>", "<|channel|>commentary<|message|>", "<|end|>")
    | Markup("<|channel|>final <|constrain|>$id<|message|>"),
    takes_one_call=True,
    adapt=_with_one_text,
)
