"""Decides what holds a request's answers to their form, and compiles it."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from headrace.contracts.errors import GenerationError, InvalidRequestError
from headrace.contracts.request import Grammar
from headrace.contracts.runner import Runner
from headrace.engine.sampling.grammar import Grammars
from headrace.text.grammar.answer import AnswerGrammar
from headrace.text.grammar.schemas import ANY_ARGUMENTS, Schema
from headrace.text.grammar.simplify import simplified
from headrace.text.request import TextRequest, ToolDefinition, Tools
from headrace.text.tool_calls.syntax import OutputSyntax

_FAILURES = InvalidRequestError, GenerationError
_SEARCH_SECONDS = 3


def grammar_of(text: TextRequest, syntax: OutputSyntax | None, runner: Runner, grammars: Grammars) -> Grammar | None:
    """A tool that is neither strict nor required never causes a refusal: it is enforced as far as it can be."""
    tools = syntax.tools if syntax else Tools()
    field = text.constraint.field if text.constraint and not tools.is_required else "tools"
    owner = text.key_name, text.cache_salt
    is_optional = not (text.constraint or tools.is_enforced)

    def compiled(schemas: Mapping[str, Schema]) -> Grammar:
        lark = AnswerGrammar(runner.tokenizer, field, owner).write(text.constraint, syntax, schemas)
        grammar = grammars.compile(lark, field, owner)
        return _BestEffort(grammar) if is_optional else grammar

    if not (syntax and tools.offered):
        return compiled({}) if text.constraint else None
    if is_optional and (text.ignores_eos or syntax.response_template):
        return None
    fallbacks = {tool.name: fallback for tool in tools.offered if (fallback := _fallback(tool, tools))}
    deadline = time.monotonic() + _SEARCH_SECONDS
    with suppress(*(_FAILURES if fallbacks else ())):
        return compiled(syntax.schemas)
    culprits = _culprits({name: syntax.schemas[name] for name in fallbacks}, compiled, deadline)
    for relaxed in ({name: fallbacks[name] for name in culprits}, fallbacks):
        with suppress(*(_FAILURES if is_optional or len(relaxed) < len(fallbacks) else ())):
            return compiled({**syntax.schemas, **relaxed})
    return None


def _fallback(tool: ToolDefinition, tools: Tools) -> Schema | None:
    """What to enforce if the tool's own schema does not compile. None if the request is then refused."""
    if tool.input_grammar:
        return simplified(tool.parameters, "tools")
    return None if tool.is_strict or tools.is_required else ANY_ARGUMENTS


class _BestEffort:
    """Lets an answer go on freely if its grammar gets stuck or proves too slow."""

    def __init__(self, grammar: Grammar | None) -> None:
        self._grammar = grammar

    def copy(self) -> "_BestEffort":
        return _BestEffort(self._grammar and self._grammar.copy())

    def allowed(self) -> bytes | None:
        try:
            return self._grammar.allowed() if self._grammar else None
        except InvalidRequestError:
            self._grammar = None
            return None

    def advance(self, token_id: int) -> None:
        if self._grammar:
            self._grammar.advance(token_id)


def _culprits(
    schemas: Mapping[str, Schema], compiled: Callable[[Mapping[str, Schema]], Grammar], deadline: float
) -> list[str]:
    """Finds by halving the tools whose schemas do not compile. Past the deadline, all that are left count as such."""
    names = list(schemas)
    if time.monotonic() > deadline:
        return names
    with suppress(*_FAILURES):
        compiled(schemas)
        return []
    halves = (names[: len(names) // 2], names[len(names) // 2 :])
    parts = [{name: schemas[name] for name in half} for half in halves]
    return [name for part in parts for name in _culprits(part, compiled, deadline)] if names[1:] else names
