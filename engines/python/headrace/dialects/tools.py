"""Tool definitions and `tool_choice` in OpenAI's chat schema, with the helpers that other dialects share."""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from headrace.contracts.errors import InvalidRequestError
from headrace.dialects.parsing import quote, read_object
from headrace.text.lengths import MAX_CHAT_CHARACTERS, check_characters
from headrace.text.request import ToolDefinition, Tools

ToolName = Annotated[str, Meta(pattern=r"^[\w.:/-]+( [\w.:/-]+)*$(?!\n)", max_length=128)]
MAX_TOOLS = 512


class FunctionSpec(Struct):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    arguments: dict[str, Any] | None = None  # TGI's name for `parameters`.
    strict: bool | None = None

    def read(self) -> ToolDefinition:
        schema = self.parameters or self.arguments or {}
        return ToolDefinition(self.name, self.description or "", schema, bool(self.strict))


class _Tool(Struct):
    function: FunctionSpec
    type: Literal["function"] = "function"


class _FunctionName(Struct):
    name: str


class _ToolReference(Struct):
    function: _FunctionName | None = None
    name: str | None = None
    namespace: str | None = None


class _AllowedTools(Struct):
    tools: list[_ToolReference]
    mode: Literal["auto", "required"] = "auto"


class ToolChoice(_ToolReference):
    """Chat completions nest the fields that the Responses API has at this level."""

    type: str = "function"
    allowed_tools: _AllowedTools | None = None
    tools: list[_ToolReference] = []
    mode: Literal["auto", "required"] = "auto"


class ToolFields(Struct, kw_only=True):
    tools: list[_Tool] = []
    tool_choice: str | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    functions: list[FunctionSpec] = []  # This and `function_call` are OpenAI's deprecated fields.
    function_call: str | ToolChoice | None = None

    def read_tools(self) -> Tools:
        offered = [spec.read() for spec in [tool.function for tool in self.tools] or self.functions]
        return choose_tools(
            offered, self.function_call or self.tool_choice, self.parallel_tool_calls and bool(self.tools)
        )


def choose_tools(offered: Sequence[ToolDefinition], choice: str | ToolChoice, allows_parallel: bool) -> Tools:
    by_name = {tool.name: tool for tool in offered}
    if len(offered) > MAX_TOOLS:
        raise InvalidRequestError(f"`tools` has {len(offered)} tools; the limit is {MAX_TOOLS}.", "tools")
    if repeated := [tool.name for tool in offered if by_name[tool.name] is not tool]:
        raise InvalidRequestError(f"`tools` has two tools named {quote(repeated[0])}.", "tools")
    names, is_required = list(by_name), choice == "required"
    if choice == "none":
        return Tools()
    if isinstance(choice, ToolChoice) and choice.type not in ("function", "custom", "allowed_tools"):
        raise InvalidRequestError(f"`tool_choice` forces {quote(choice.type)}, which is not run here.", "tool_choice")
    if isinstance(choice, ToolChoice) and choice.type == "allowed_tools":
        allowed = choice.allowed_tools or choice
        names, is_required = list(filter(None, map(_name, allowed.tools))), allowed.mode == "required"
    elif choice not in ("auto", "required"):  # TGI takes a bare name.
        names, is_required, allows_parallel = [choice if isinstance(choice, str) else _name(choice)], True, False
    if unknown := [name for name in names if name not in by_name]:
        raise InvalidRequestError(f"`tool_choice` names {quote(unknown[0])}, which is not in `tools`.", "tool_choice")
    if is_required and not names:
        raise InvalidRequestError("`tool_choice` asks for a tool call, but `tools` has no function.", "tool_choice")
    return Tools([by_name[name] for name in dict.fromkeys(names)], is_required, allows_parallel)


def earlier_tool_call(call_id: str, name: str, arguments: str | dict[str, Any]) -> dict[str, Any]:
    """A tool call from the chat's history, as templates take it. Clients do send back truncated arguments."""
    given = parse_arguments(arguments) if isinstance(arguments, str) else arguments
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": given or {}}}


def check_arguments(texts: Iterable[object], field: str) -> None:
    """Earlier tool calls' arguments are JSON inside strings, which the limits on a body do not see."""
    check_characters(sum(len(text) for text in texts if isinstance(text, str)), MAX_CHAT_CHARACTERS, field)


def parse_arguments(text: str) -> dict[str, Any] | None:
    """Parses a tool call's arguments. None if they are malformed or truncated."""
    with suppress(InvalidRequestError):
        return read_object(text.encode())
    return None


def segment_id(prefix: str, answer_id: str, *place: int) -> str:
    return prefix + hashlib.sha256(repr((answer_id, place)).encode()).hexdigest()[:24]


def full_name(namespace: str | None, name: str | None) -> str:
    """The name that the model sees."""
    return ".".join(filter(None, (namespace, name)))


def _name(reference: _ToolReference) -> str:
    return reference.function.name if reference.function else full_name(reference.namespace, reference.name)
