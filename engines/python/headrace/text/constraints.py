"""Writes a request's structured output, with its reasoning and tool calls, as one grammar in llguidance's Lark."""

import json
import re
from collections.abc import Hashable, Iterable
from functools import lru_cache
from typing import Any

from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.tokenizer import Tokenizer
from headrace.engine.sampling.grammar import MAX_GRAMMAR_CHARACTERS
from headrace.text.request import Constraint, ToolDefinition
from headrace.text.tool_calls.syntax import END_THINK, THINK, OutputSyntax, Reasoning

MAX_GBNF_RULES = 1000

_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
# With no bound a model can fill its whole answer with legal white space.
_JSON_OPTIONS = {"x-guidance": {"whitespace_pattern": r" |\n[ \t]{0,20}"}}
_ANY_TEXT = "/(?s:.*)/"
_KEEPS_OPEN = {"additionalProperties", "patternProperties", "minProperties", "anyOf", "$ref"}


def write_grammar(
    constraint: Constraint | None, syntax: OutputSyntax | None, tokenizer: Tokenizer, owner: Hashable = None
) -> tuple[str, str] | None:
    """Returns the grammar, and the field to blame if it does not compile. None if the output is unconstrained.

    Caches are per `owner`, or timing would reveal which grammars other clients sent.
    """
    tools = syntax.tools if syntax and syntax.tools.offered else None
    if not (constraint or (tools and (tools.is_required or any(tool.is_strict for tool in tools.offered)))):
        return None
    field = constraint.field if constraint and not (tools and tools.is_required) else "tools"
    try:
        return _GrammarWriter(tokenizer, owner).write(constraint, syntax), field
    except RecursionError as error:
        raise InvalidRequestError(f"`{field}` is nested too deeply.", field) from error


class _GrammarWriter:
    def __init__(self, tokenizer: Tokenizer, owner: Hashable) -> None:
        self._owner = owner
        self._tokenizer = tokenizer
        self._rules: list[str] = []

    def write(self, constraint: Constraint | None, syntax: OutputSyntax | None) -> str:
        answers = []
        if syntax and syntax.tools.offered:
            answers = self._with_tool_calls(syntax, allows_any_text=not constraint)
        if constraint and not (syntax and syntax.tools.is_required):
            answers.append(self._rule(_expression(constraint, self._owner)))
        reasoning = self._reasoning(syntax.reasoning) if syntax else ""
        return "\n".join([f"start: {reasoning} ({' | '.join(answers)})", *self._rules])

    def _reasoning(self, reasoning: Reasoning) -> str:
        if reasoning is Reasoning.UNEXPECTED:
            return ""
        rest = f"{self._text_through(END_THINK)} /\\n{{1,2}}/?"
        return rest if reasoning is Reasoning.BEGUN else f"({self._literals([THINK])} {rest})?"

    def _with_tool_calls(self, syntax: OutputSyntax, allows_any_text: bool) -> list[str]:
        tool_format, tools = syntax.tool_format, syntax.tools
        options = [
            f"{self._literals(tool_format.head_for(tool.name))} {self._rule(_arguments(tool, tools.is_required))}"
            for tool in tools.offered
        ]
        call = self._rule(f"({' | '.join(options)}) {self._literals([tool_format.tail])}")
        more = f"({self._literals(tool_format.separator)} {call})*" if tools.allows_parallel else ""
        list_start, closing = self._literals([tool_format.list_start]), self._literals(tool_format.closing)
        calls = self._rule(f'" "? {list_start} {call} {more} {closing}')
        optional = (f"{self._literals([marker])}?" for marker in tool_format.other_markers)
        opener = self._literals([tool_format.opener]) or "".join(optional)
        if tools.is_required or not allows_any_text:
            return [f"{opener} {calls}"]
        if tool_format.opener:
            return [f"{self._text_through(tool_format.opener)} {calls}", _ANY_TEXT]
        return [f"{opener} {calls}", r"/[^{\s](?s:.*)/"]

    def _text_through(self, marker: str) -> str:
        literal = self._literals([marker])
        return f"{_ANY_TEXT} {literal}" if literal.startswith("<") else self._rule(f"{_ANY_TEXT} {literal}", "[lazy]")

    def _literals(self, texts: Iterable[str]) -> str:
        return " ".join(self._special_token(text) or json.dumps(text, ensure_ascii=False) for text in texts if text)

    def _special_token(self, text: str) -> str | None:
        tokenizer = self._tokenizer
        for token_id in tokenizer.special_token_ids.intersection(tokenizer.encode(text, add_special_tokens=False)):
            if tokenizer.token_bytes(token_id, None).strip() == text.encode():
                return f"<[{token_id}]>"
        return None

    def _rule(self, expression: str, attributes: str = "") -> str:
        name = f"part{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {expression}")
        return name


def _expression(constraint: Constraint, owner: Hashable) -> str:
    import llguidance

    if isinstance(constraint.value, str) and len(constraint.value) > MAX_GRAMMAR_CHARACTERS:
        message = f"`{constraint.field}` cannot be enforced: it has more than {MAX_GRAMMAR_CHARACTERS} characters"
        raise InvalidRequestError(message, constraint.field)
    if constraint.kind == "json":
        return _json(constraint.value)
    if constraint.kind == "choice":
        # As one terminal: a rule's alternatives are each tried at every token.
        return f"CHOICE\nCHOICE: {' | '.join(json.dumps(text, ensure_ascii=False) for text in constraint.value)}"
    if constraint.kind == "regex":
        return f"/{llguidance.regex_to_lark(constraint.value, 'dw')}/" if constraint.value else '""'
    try:
        return f"%lark {{\n{_as_lark(constraint.value, owner)}\n}}"
    except Exception as error:  # The converter raises many exception types.
        cause = " ".join(str(error).split())[:300]
        raise InvalidRequestError(f"`{constraint.field}` cannot be read as GBNF: {cause}", constraint.field) from error


@lru_cache(maxsize=32)
def _as_lark(grammar: str, owner: Hashable) -> str:
    """Converts GBNF. The converter holds the GIL, which stalls the step, and is quadratic in the number of rules."""
    from llguidance.gbnf_to_lark import gbnf_to_lark

    grammar = grammar.removeprefix("\ufeff")
    if not (num_rules := len(_GBNF_RULE.findall(grammar))):
        return grammar
    if num_rules > MAX_GBNF_RULES:
        raise ValueError(f"the limit is {MAX_GBNF_RULES} rules")
    return gbnf_to_lark(grammar)


def _arguments(tool: ToolDefinition, is_required: bool) -> str:
    if not (is_required or tool.is_strict):
        return _json({"type": "object"})
    given = tool.parameters or {"properties": {}}
    takes_none = given.get("properties") == {} and not given.keys() & {*_KEEPS_OPEN, "required"}
    return _json({**given, "type": "object", **({"additionalProperties": False} if takes_none else {})})


def _json(schema: dict[str, Any]) -> str:
    return "%json " + json.dumps((schema if _combines(schema) else _closed(schema)) | _JSON_OPTIONS)


def _combines(node: Any) -> bool:
    """Whether any object's properties may be stated in more than one place."""
    keys = node.keys() if isinstance(node, dict) else set()
    if keys & {"allOf", "oneOf"} or (keys & {"anyOf", "$ref"} and keys & {"properties", "required"}):
        return True
    return any(map(_combines, node.values() if keys else node if isinstance(node, list) else ()))


def _closed(schema: Any) -> Any:
    """Forbids extra properties where an object lists its own. JSON Schema allows extras, but authors expect none."""
    if not isinstance(schema, dict):
        return schema
    closed = dict(schema)
    for keyword, value in schema.items():
        if keyword in ("properties", "$defs", "definitions") and isinstance(value, dict):
            closed[keyword] = {name: _closed(member) for name, member in value.items()}
        elif keyword in ("items", "prefixItems", "anyOf"):
            closed[keyword] = [_closed(member) for member in value] if isinstance(value, list) else _closed(value)
    listed, required = schema.get("properties"), schema.get("required", [])
    is_plain = isinstance(listed, dict) and isinstance(required, list) and not schema.keys() & _KEEPS_OPEN
    if is_plain and listed and all(str(name) in listed for name in required):
        closed["additionalProperties"] = False
    return closed
