"""Writes a request's structured output, with its reasoning and tool calls, as one grammar in llguidance's Lark."""

import json
import re
from collections.abc import Hashable, Mapping
from functools import lru_cache

from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.tokenizer import Tokenizer
from headrace.text.grammar.rules import ANY_TEXT, Rules, literal, regex_terminal
from headrace.text.grammar.schemas import Schema
from headrace.text.grammar.simplify import simplified
from headrace.text.grammar.values import JSON, ValueGrammar
from headrace.text.markup import NAME, NOTHING, SPACE, Markup
from headrace.text.request import Constraint
from headrace.text.tool_calls.syntax import OutputSyntax, Reasoning

MAX_CONSTRAINT_CHARACTERS = 1 << 18
MAX_GBNF_RULES = 1000

_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
_NEWLINES = r"/\n{1,2}/?"


class AnswerGrammar:
    """Errors name `field`. Caches are per `owner`, or timing would reveal which grammars other clients sent."""

    def __init__(self, tokenizer: Tokenizer, field: str, owner: Hashable = None) -> None:
        self._tokenizer, self._owner = tokenizer, owner
        self._rules = Rules(tokenizer, field)

    def write(self, constraint: Constraint | None, syntax: OutputSyntax | None, schemas: Mapping[str, Schema]) -> str:
        """`schemas` has the arguments of each tool that may be called."""
        rules = self._rules
        try:
            content = rules.rule(self._content(constraint)) if constraint else None
            return rules.grammar(self._chat(content, syntax, schemas) if syntax else str(content))
        except RecursionError as error:
            raise rules.refusal("it is nested too deeply") from error

    def _chat(self, content: str | None, syntax: OutputSyntax, schemas: Mapping[str, Schema]) -> str:
        rules, form, tools = self._rules, syntax.form, syntax.tools
        if is_free := not (content or tools.is_required):
            answer = self._free_answer(syntax, schemas)
        else:
            choices = [content] if content and not tools.is_required else []
            if schemas:
                calls, space = self._calls(syntax, schemas), rules.markup(SPACE)
                more = f"({rules.markup(SPACE + form.opener)} {calls})*" if tools.allows_parallel else ""
                choices.append(f"{rules.markup(form.leading_opener | form.opener)} {calls} {more} {space}")
            dropped = form.dropped and rules.markup(form.dropped)
            answer = f"{dropped}{{0,2}} {rules.any_of(choices)} {dropped}?" if dropped else rules.any_of(choices)
        end = rules.special_token(form.end_marker)
        if end and end not in {f"<[{token_id}]>" for token_id in self._tokenizer.end_token_ids}:
            answer += f" {end}?"
        if syntax.reasoning is Reasoning.UNEXPECTED:
            return answer
        rest = f"{rules.markup(form.reasoning_end, after_any_text=True)} {_NEWLINES} {answer}"
        rest = rules.any_of([rest, ANY_TEXT] if is_free else [rest])
        if syntax.reasoning is Reasoning.BEGUN:
            return rest
        start = form.reasoning_start
        plain = [rules.rule(f"{_NEWLINES} {terminal}", "[lazy]") for terminal in rules.plain_markup(start)]
        return f"{rules.any_of(plain) if plain else rules.markup(start)} {rest} | {answer}"

    def _free_answer(self, syntax: OutputSyntax, schemas: Mapping[str, Schema]) -> str:
        """Any text, in which an opener must go on to valid tool calls."""
        rules, form, calls = self._rules, syntax.form, self._calls(syntax, schemas)
        special = Markup(*(text for text in form.dropped.spellings if not rules.plain_markup(Markup(text))))
        between = f"({ANY_TEXT} {rules.markup(special)})*" if special else ""
        opened = f"{between} {rules.markup(form.opener, after_any_text=True)} {calls}"
        text = f"{between} {ANY_TEXT}"
        after_calls = f"({opened})* {text}" if syntax.tools.allows_parallel else rules.markup(SPACE)
        choices = [f"{opened} {after_calls}", text]
        names = rules.terminal(" | ".join(map(literal, schemas)))
        if form.leading_opener.write():
            opener = rules.rule(" | ".join(rules.plain_markup(form.leading_opener)), "[lazy]")
            choices.append(f"{opener} {calls} {after_calls}")
        elif form.leading_opener:  # With no marker at all, only a whole head tells a tool call from other JSON.
            starts = Markup(*dict.fromkeys(text.partition(NAME)[0] for text in form.head.spellings))
            ends = Markup(*dict.fromkeys(NAME + text.partition(NAME)[2] for text in form.head.spellings))
            others = f"({self._not_starting(starts)} | {rules.markup(starts)} {self._not_starting(ends, names)})"
            choices = [f"{others} ({rules.markup(form.opener)} {calls} {after_calls})?", f"{calls} {after_calls}"]
        return rules.any_of(choices)

    def _not_starting(self, markup: Markup, name: str = "") -> str:
        """Any text that does not start with the markup."""
        starts = " | ".join(self._rules.plain_markup(markup, name))
        return self._rules.terminal(f"{ANY_TEXT} & ~(/\\s*/ ({starts}) {ANY_TEXT})")

    def _calls(self, syntax: OutputSyntax, schemas: Mapping[str, Schema]) -> str:
        """All that follows one opener."""
        rules, form = self._rules, syntax.form
        arguments = {name: form.arguments.grammar(rules, schema) for name, schema in schemas.items()}
        heads = rules.any_of(f"{rules.markup(form.head, literal(name))} {rest}" for name, rest in arguments.items())
        call, separator = (
            f"{heads} {rules.markup(form.tail)}",
            form.separator if syntax.tools.allows_parallel else NOTHING,
        )
        more = f"({rules.markup(separator)} {call})*" if separator else ""
        return rules.rule(f"{call} {more} {rules.markup(form.closing)}")

    def _content(self, constraint: Constraint) -> str:
        text = (
            constraint.value if isinstance(constraint.value, str) else json.dumps(constraint.value, ensure_ascii=False)
        )
        if len(text) > MAX_CONSTRAINT_CHARACTERS:
            raise self._rules.refusal(f"it has more than {MAX_CONSTRAINT_CHARACTERS} characters")
        if constraint.kind != "json":
            return _expression(constraint, self._owner)
        schema = simplified(constraint.value, constraint.field)
        return ValueGrammar(self._rules, schema, JSON, keeps_order=True).value(schema.root)


def _expression(constraint: Constraint, owner: Hashable) -> str:
    if constraint.kind == "choice":
        # As one terminal: a rule's alternatives are each tried at every token.
        return f"CHOICE\nCHOICE: {' | '.join(map(literal, constraint.value))}"
    if constraint.kind == "regex":
        return regex_terminal(constraint.value)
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
