"""Presents the Responses API's kinds of tools to the model as plain functions."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from headrace.contracts.errors import InvalidRequestError
from headrace.dialects.parsing import quote
from headrace.dialects.tools import ToolName, full_name
from headrace.text.request import ToolDefinition

_MAX_NAME_CHARACTERS = 128


class _Format(Struct):
    syntax: Literal["lark", "regex"] | None = None
    definition: str = ""


class _Member(Struct):
    type: str
    name: ToolName | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: _Format | None = None


class Tool(_Member):
    tools: list[_Member] = []  # Of a namespace.


class Function(NamedTuple):
    """A tool, with what its calls must say to the client."""

    definition: ToolDefinition
    names: dict[str, str]
    is_custom: bool


def functions_of(tools: Sequence[Tool]) -> Iterator[Function]:
    """Passes over every other type: those tools run on OpenAI's servers, or are trained into its models."""
    for tool in tools:
        namespace, members = (tool.name, tool.tools) if tool.type == "namespace" else (None, [tool])
        for member in members:
            if member.type not in ("function", "custom"):
                if member.name and member.parameters is not None:  # No built-in tool has both.
                    raise InvalidRequestError(f"In `tools`, {quote(member.type)} is no type of tool.", "tools")
                continue
            name = full_name(namespace, member.name)
            if not member.name or len(name) > _MAX_NAME_CHARACTERS:
                message = (
                    f"Each of `tools` needs a `name` beside its `type`, of at most {_MAX_NAME_CHARACTERS} characters."
                )
                raise InvalidRequestError(message, "tools")
            names = {"name": member.name, **({"namespace": namespace} if namespace else {})}
            plain = ToolDefinition(name, member.description or "", member.parameters or {}, bool(member.strict))
            is_custom = member.type == "custom"
            yield Function(_custom(plain, member.format or _Format()) if is_custom else plain, names, is_custom)


def _custom(plain: ToolDefinition, form: _Format) -> ToolDefinition:
    """A custom tool takes one text, which becomes the argument `input`."""
    text = {"type": "string", **({"pattern": f"^(?:{form.definition})$"} if form.syntax == "regex" else {})}
    grammar = form.definition if form.syntax == "lark" else ""
    description = f"{plain.description}\n\n`input` must follow this Lark grammar:\n{grammar}" if grammar else None
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return ToolDefinition(plain.name, description or plain.description, parameters, input_grammar=grammar)
