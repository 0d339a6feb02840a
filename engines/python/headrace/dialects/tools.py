"""Functions that a model may call, as OpenAI's chat declares them, and what the other dialects share with it."""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from headrace.contracts.errors import InvalidRequestError
from headrace.dialects.parsing import quote, read_object
from headrace.text.lengths import MAX_CHAT_CHARACTERS, check_characters
from headrace.text.request import Function, Tools

FunctionName = Annotated[str, Meta(pattern=r"^[\w.:/-]+( [\w.:/-]+)*$(?!\n)", max_length=128)]
MAX_FUNCTIONS = 512


class Declaration(Struct):
    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    arguments: dict[str, Any] | None = None  # TGI's name for those.
    strict: bool | None = None

    def read(self) -> Function:
        return Function(self.name, self.description or "", self.parameters or self.arguments or {}, bool(self.strict))


class _Tool(Struct):
    function: Declaration
    type: Literal["function"] = "function"


class _Named(Struct):
    name: str


class _Listed(Struct):
    function: _Named | None = None
    name: str | None = None


class _Allowed(Struct):
    tools: list[_Listed]
    mode: Literal["auto", "required"] = "auto"


class ToolChoice(_Listed):
    """Chat nests what Responses lays flat."""

    type: Literal["function", "allowed_tools"] = "function"
    allowed_tools: _Allowed | None = None
    tools: list[_Listed] = []
    mode: Literal["auto", "required"] = "auto"


class ToolFields(Struct, kw_only=True):
    tools: list[_Tool] = []
    tool_choice: str | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    functions: list[Declaration] = []  # This and the next are the obsolete forms.
    function_call: str | ToolChoice | None = None

    def read_tools(self) -> Tools:
        functions = [each.read() for each in [tool.function for tool in self.tools] or self.functions]
        return choose_tools(
            functions, self.function_call or self.tool_choice, self.parallel_tool_calls and bool(self.tools)
        )


def choose_tools(functions: Sequence[Function], choice: str | ToolChoice, allows_several: bool) -> Tools:
    by_name = {each.name: each for each in functions}
    if len(by_name) < len(functions) or len(functions) > MAX_FUNCTIONS:
        raise InvalidRequestError(f"`tools` may have {MAX_FUNCTIONS} functions, each under a name of its own.", "tools")
    names, needs_call = list(by_name), choice == "required"
    if choice == "none":
        return Tools()
    if isinstance(choice, ToolChoice) and choice.type == "allowed_tools":
        allowed = choice.allowed_tools or choice
        names, needs_call = [_name(each) for each in allowed.tools], allowed.mode == "required"
    elif choice not in ("auto", "required"):  # TGI takes a bare name.
        names, needs_call, allows_several = [choice if isinstance(choice, str) else _name(choice)], True, False
    if unknown := [name for name in names if name not in by_name]:
        raise InvalidRequestError(f"`tool_choice` names {quote(unknown[0])}, which is not in `tools`.", "tool_choice")
    if needs_call and not names:
        raise InvalidRequestError("`tool_choice` asks for a call, but there are no `tools`.", "tool_choice")
    return Tools([by_name[name] for name in dict.fromkeys(names)], needs_call, allows_several)


def earlier_call(call_id: str, name: str, arguments: str | dict[str, Any]) -> dict[str, Any]:
    """As templates take it. Clients do send back calls that were cut short."""
    given = arguments_object(arguments) if isinstance(arguments, str) else arguments
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": given or {}}}


def check_arguments(texts: Iterable[object], field: str) -> None:
    """Earlier calls' arguments are JSON inside strings, which the limits on a body do not see."""
    check_characters(sum(len(text) for text in texts if isinstance(text, str)), MAX_CHAT_CHARACTERS, field)


def arguments_object(text: str) -> dict[str, Any] | None:
    """None for a call that is malformed, or was cut short."""
    with suppress(InvalidRequestError):
        return read_object(text.encode())
    return None


def part_id(prefix: str, answer_id: str, *place: int) -> str:
    return prefix + hashlib.sha256(repr((answer_id, place)).encode()).hexdigest()[:24]


def _name(listed: _Listed) -> str:
    return listed.function.name if listed.function else listed.name or ""
