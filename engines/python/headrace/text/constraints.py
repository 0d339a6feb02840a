"""Writes what an answer must be, its reasoning and calls included, as one grammar in llguidance's Lark."""

import json
import re
from collections.abc import Hashable, Iterable
from functools import lru_cache
from typing import Any

from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.tokenizer import Tokenizer
from headrace.engine.sampling.grammar import MAX_GRAMMAR_CHARACTERS
from headrace.text.request import Constraint, Function
from headrace.text.tool_calls.markup import END_THINK, THINK, Markup, Thinking

MAX_GBNF_RULES = 1000

_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
# With no bound a model can fill its whole answer with legal white space.
_JSON_OPTIONS = {"x-guidance": {"whitespace_pattern": r" |\n[ \t]{0,20}"}}
_ANY_TEXT = "/(?s:.*)/"
_KEEPS_OPEN = {"additionalProperties", "patternProperties", "minProperties", "anyOf", "$ref"}


def write_grammar(
    constraint: Constraint | None, markup: Markup | None, tokenizer: Tokenizer, owner: Hashable = None
) -> tuple[str, str] | None:
    """With the field that is to blame if it does not compile. None if the answer may be anything.

    What is cached for one `owner` is not for another, or speed would show who has sent what.
    """
    tools = markup.tools if markup and markup.tools.functions else None
    if not (constraint or (tools and (tools.needs_call or any(each.is_strict for each in tools.functions)))):
        return None
    field = constraint.field if constraint and not (tools and tools.needs_call) else "tools"
    try:
        return _Writer(tokenizer, owner).write(constraint, markup), field
    except RecursionError as error:
        raise InvalidRequestError(f"`{field}` is nested too deeply.", field) from error


class _Writer:
    def __init__(self, tokenizer: Tokenizer, owner: Hashable) -> None:
        self._owner = owner
        self._tokenizer = tokenizer
        self._rules: list[str] = []

    def write(self, constraint: Constraint | None, markup: Markup | None) -> str:
        answers = []
        if markup and markup.tools.functions:
            answers = self._with_calls(markup, allows_any_text=not constraint)
        if constraint and not (markup and markup.tools.needs_call):
            answers.append(self._rule(_expression(constraint, self._owner)))
        thought = self._thought(markup.thinking) if markup else ""
        return "\n".join([f"start: {thought} ({' | '.join(answers)})", *self._rules])

    def _thought(self, thinking: Thinking) -> str:
        if thinking is Thinking.UNEXPECTED:
            return ""
        rest = f"{self._text_through(END_THINK)} /\\n{{1,2}}/?"
        return rest if thinking is Thinking.BEGUN else f"({self._literals([THINK])} {rest})?"

    def _with_calls(self, markup: Markup, allows_any_text: bool) -> list[str]:
        form, tools = markup.form, markup.tools
        options = [
            f"{self._literals(form.head_for(each.name))} {self._rule(_arguments(each, tools.needs_call))}"
            for each in tools.functions
        ]
        call = self._rule(f"({' | '.join(options)}) {self._literals([form.tail])}")
        more = f"({self._literals(form.between)} {call})*" if tools.allows_several else ""
        calls = self._rule(f'" "? {self._literals([form.lead])} {call} {more} {self._literals(form.closing)}')
        opener = self._literals([form.opener]) or "".join(f"{self._literals([each])}?" for each in form.other_marks)
        if tools.needs_call or not allows_any_text:
            return [f"{opener} {calls}"]
        if form.opener:
            return [f"{self._text_through(form.opener)} {calls}", _ANY_TEXT]
        return [f"{opener} {calls}", r"/[^{\s](?s:.*)/"]

    def _text_through(self, mark: str) -> str:
        literal = self._literals([mark])
        return f"{_ANY_TEXT} {literal}" if literal.startswith("<") else self._rule(f"{_ANY_TEXT} {literal}", "[lazy]")

    def _literals(self, texts: Iterable[str]) -> str:
        return " ".join(self._special_token(each) or json.dumps(each, ensure_ascii=False) for each in texts if each)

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
        return f"CHOICE\nCHOICE: {' | '.join(json.dumps(each, ensure_ascii=False) for each in constraint.value)}"
    if constraint.kind == "regex":
        return f"/{llguidance.regex_to_lark(constraint.value, 'dw')}/" if constraint.value else '""'
    try:
        return f"%lark {{\n{_as_lark(constraint.value, owner)}\n}}"
    except Exception as error:  # The converter raises all kinds.
        cause = " ".join(str(error).split())[:300]
        raise InvalidRequestError(f"`{constraint.field}` cannot be read as GBNF: {cause}", constraint.field) from error


@lru_cache(maxsize=32)
def _as_lark(grammar: str, owner: Hashable) -> str:
    """The converter is Python, which holds up the step, and takes time by the square of the rules."""
    from llguidance.gbnf_to_lark import gbnf_to_lark

    grammar = grammar.removeprefix("\ufeff")
    if not (num_rules := len(_GBNF_RULE.findall(grammar))):
        return grammar
    if num_rules > MAX_GBNF_RULES:
        raise ValueError(f"the limit is {MAX_GBNF_RULES} rules")
    return gbnf_to_lark(grammar)


def _arguments(function: Function, needs_call: bool) -> str:
    if not (needs_call or function.is_strict):
        return _json({"type": "object"})
    given = function.parameters or {"properties": {}}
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
    """An object that lists its properties gets no others. The schema allows them, but whoever wrote it expects none."""
    if not isinstance(schema, dict):
        return schema
    closed = dict(schema)
    for keyword, value in schema.items():
        if keyword in ("properties", "$defs", "definitions") and isinstance(value, dict):
            closed[keyword] = {name: _closed(each) for name, each in value.items()}
        elif keyword in ("items", "prefixItems", "anyOf"):
            closed[keyword] = [_closed(each) for each in value] if isinstance(value, list) else _closed(value)
    listed, required = schema.get("properties"), schema.get("required", [])
    is_plain = isinstance(listed, dict) and isinstance(required, list) and not schema.keys() & _KEEPS_OPEN
    if is_plain and listed and all(str(name) in listed for name in required):
        closed["additionalProperties"] = False
    return closed
