"""A small chat template for each form of tool calls, with the markers that its family has as special tokens."""

import json
from typing import NamedTuple

import jinja2


class Family(NamedTuple):
    calls: str  # Jinja that renders `calls`.
    special: str
    thought: tuple[str, str] = ("<think>\n", "\n</think>\n\n")
    remark: str = "{}\n"  # Content before the calls. Empty if the form allows none.
    answer: str = "{}"
    sign: str = ""

    @property
    def template(self):
        start, end = self.thought
        return (
            f"{_MACROS}{{# {self.sign} {start} #}}{{% if tools %}}tools: {{{{ tools | tojson }}}}\n{{% endif %}}"
            "{% for m in messages %}{{ m.role }}:"
            f"{{% if m.reasoning_content %}}{start}{{{{ m.reasoning_content }}}}{end}{{% endif %}}{{{{ m.content }}}}"
            "{% if m.tool_calls %}{% set calls = m.tool_calls | map(attribute='function') | list %}"
            f"{self.calls}{{% endif %}};{{% endfor %}}assistant:"
        )

    def rendered(self, calls):
        environment = jinja2.Environment(keep_trailing_newline=True)
        environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
        functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
        return environment.from_string(_MACROS + self.calls).render(calls=functions)

    def output(self, thought, remark, calls):
        return thought.join(self.thought) + self.remark.format(remark) + self.rendered(calls)


def _each(body, between=""):
    return f"{{% for c in calls %}}{body}{{{{ '' if loop.last else {between!r} }}}}{{% endfor %}}"


def _arguments(body, between=""):
    return f"{{% for k, v in c.arguments.items() %}}{body}{{{{ '' if loop.last else {between!r} }}}}{{% endfor %}}"


_MACROS = """{% macro gemma(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ '{' }}
{%- for k, m in v | dictsort %}{{ k }}:{{ gemma(m) }}{{ '' if loop.last else ',' }}{% endfor %}{{ '}' }}
{%- elif v is sequence %}[{% for m in v %}{{ gemma(m) }}{{ '' if loop.last else ',' }}{% endfor %}]
{%- else %}{{ v | tojson }}{% endif %}{% endmacro %}"""
_JSON, _VALUE = "{{ c | tojson }}", "{{ v if v is string or v is boolean or v is none else v | tojson }}"
_LIST, _THINK = f"[{_each(_JSON, ', ')}]", "<think> </think>"
_NEXT = "<|end|><|start|>assistant"

FAMILIES = {
    "hermes": Family(_each(f"<tool_call>\n{_JSON}\n</tool_call>", "\n"), ""),
    "llama": Family(
        _each('{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }}}', "; "),
        "<|python_tag|>",
        remark="",
        sign="<|python_tag|>",
    ),
    "mistral": Family(
        _each("[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}"),
        "[TOOL_CALLS] [ARGS] [THINK] [/THINK]",
        ("[THINK]", "[/THINK]"),
    ),
    "mistral_list": Family(f"[TOOL_CALLS]{_LIST}", "[TOOL_CALLS]", ("[THINK]", "[/THINK]")),
    "qwen_xml": Family(
        _each(
            "<tool_call>\n<function={{ c.name }}>\n"
            + _arguments(f"<parameter={{{{ k }}}}>\n{_VALUE}\n</parameter>\n")
            + "</function>\n</tool_call>",
            "\n",
        ),
        "",
    ),
    "glm": Family(
        _each(
            "<tool_call>{{ c.name }}"
            + _arguments(f"<arg_key>{{{{ k }}}}</arg_key><arg_value>{_VALUE}</arg_value>")
            + "</tool_call>"
        ),
        f"{_THINK} <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
    ),
    "gemma4": Family(
        _each("<|tool_call>call:{{ c.name }}{{ gemma(c.arguments) }}<tool_call|>"),
        '<|tool_call> <tool_call|> <|"|> <|channel> <channel|> <|tool_response>',
        ("<|channel>thought\n", "\n<channel|>"),
    ),
    "harmony": Family(
        _each("<|channel|>commentary to=functions.{{ c.name }} <|constrain|>json<|message|>{{ c.arguments | tojson }}"),
        "<|channel|> <|message|> <|end|> <|start|> <|constrain|> <|call|>",
        ("<|channel|>analysis<|message|>", _NEXT),
        remark="<|channel|>commentary<|message|>{}" + _NEXT,
        answer="<|channel|>final<|message|>{}",
    ),
    "lfm2": Family(
        "<|tool_call_start|>["
        + _each("{{ c.name }}(" + _arguments("{{ k }}={{ '%r' % (v,) }}", ", ") + ")", ", ")
        + "]<|tool_call_end|>",
        "<|tool_call_start|> <|tool_call_end|>",
    ),
    "granite": Family(
        f"<|tool_call|>{_LIST}", "<|tool_call|>", answer="<response>{}</response>", sign="<|start_of_role|>"
    ),
    "phi": Family(f"<|tool_call|>{_LIST}<|/tool_call|>", "<|tool_call|> <|/tool_call|>", sign="<|/tool|>"),
    "nemotron": Family(f"<TOOLCALL>{_LIST}</TOOLCALL>", ""),
}
