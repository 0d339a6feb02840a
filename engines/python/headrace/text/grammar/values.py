"""Writes the grammar of the values that fit a schema.

llguidance can compile a schema itself, but only for JSON, and only with keys in the schema's order: a model that
writes a later key first loses the earlier one. So objects and lists are written here, and it is given their leaves.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from headrace.text.grammar.quoted import quoted_grammar
from headrace.text.grammar.rules import LARK_KEYWORD, WHITE_SPACE, Rules, literal
from headrace.text.grammar.schemas import Node, Schema, other_members
from headrace.text.markup import Markup

COMMA = "~,~"

_WORDS: dict[str, tuple[bool | None, ...]] = {"boolean": (True, False), "null": (None,)}
_MAX_TRACKED_KEYS = 64  # The bits of a rule's parameter. Any further key is optional, and may repeat.
_HANDLED = {
    "object": {"type", "properties", "required", "additionalProperties"},
    "array": {"type", "items", "minItems", "maxItems"},
}
_SCALARS = ("string", "number", "integer", "boolean", "null")
_OTHER_BARE_KEY = r"/[^\s<>=:,(){}\[\]\x22']+( [^\s<>=:,(){}\[\]\x22']+)*/"
_OTHER_QUOTED_KEY = r"/[^\x22'\\\x00-\x1f]{1,200}/"
_PYTHON_STRING = r"/\x22([^\x22\\]|\\.)*\x22/ | /'([^'\\]|\\.)*'/"


@dataclass(frozen=True)
class Style:
    """How a notation writes values. Unless it is JSON or has a `raw_quote`, its strings are Python's."""

    key: Markup
    raw_quote: str = ""  # Stands on both sides of a string, which has no escapes.


JSON = Style(Markup('"$name"~: '))


class ValueGrammar:
    """With `keeps_order`, required keys come in the schema's order. Other keys may come anywhere."""

    def __init__(self, rules: Rules, schema: Schema, style: Style, keeps_order: bool = False) -> None:
        self._rules, self._schema, self._style, self._keeps_order = rules, schema, style, keeps_order
        self._names: dict[str, str] = {}

    def value(self, node: Node) -> str:
        if (key := json.dumps(node)) not in self._names:
            self._names[key] = name = self._rules.new_name()  # First, since the schema may refer to itself.
            self._rules.define(name, self._rules.any_of(self._alternatives(node)))
        return self._names[key]

    def arguments(self, key: Markup, value: Callable[[Node], str], separator: str) -> str:
        """The members of the root object, without brackets."""
        cases = (case for case in self._schema.cases(self._schema.root) if case["type"] == "object")
        return self._rules.any_of(self._members(case, key, value, separator) for case in cases)

    def _alternatives(self, node: Node) -> list[str]:
        if self._style is not JSON:
            return [self._case(case) for case in self._schema.cases(node)]
        if not node or self._schema.is_combination(node):
            return [self._json(node)] if node is not False else []
        cases = self._schema.cases(node)
        leaves = [case for case in cases if not _has_members(case)]
        leaf = [self._json(leaves[0] if len(leaves) == 1 else {"anyOf": leaves})] if leaves else []
        return [*leaf, *map(self._case, filter(_has_members, cases))]

    def _json(self, node: Node) -> str:
        """Beside another `%json`, llguidance lets white space come first, so a scalar is allowed none."""
        if LARK_KEYWORD in node:
            grammar = quoted_grammar(node[LARK_KEYWORD])
            return self._rules.nested(grammar) if grammar else self._json({"type": "string"})
        is_scalar = all(case.get("type") in _SCALARS for case in node.get("anyOf", [node]) if case is not False)
        options = {"whitespace_flexible": False} if is_scalar else {"whitespace_pattern": WHITE_SPACE}
        definitions = {"$defs": self._schema.definitions} if '"$ref"' in json.dumps(node) else {}
        return self._rules.rule(f"%json {json.dumps({**node, **definitions, 'x-guidance': options})}")

    def _case(self, case: Node) -> str:
        rules, kind = self._rules, case["type"]
        if kind in ("object", "array") and "enum" in case:
            return rules.any_of(map(self._constant, case["enum"]))
        if kind == "object":
            members = self._members(case, self._style.key, self.value, COMMA)
            return f"{rules.markup(Markup('{~'))} {members} {rules.markup(Markup('~}'))}"
        if kind == "array":
            return f"{rules.markup(Markup('[~'))} {self._items(case)} {rules.markup(Markup('~]'))}"
        if kind == "string":
            return self._string(case)
        return self.word(case) or self._json(case)

    def _constant(self, value: dict[str, Any] | list[Any]) -> str:
        if isinstance(value, dict):
            members = {key: {"enum": [member]} for key, member in value.items()}
            return self.value(
                {"type": "object", "properties": members, "required": [*value], "additionalProperties": False}
            )
        start, comma, end = (self._rules.markup(Markup(text)) for text in ("[~", COMMA, "~]"))
        return f"{start} {f' {comma} '.join(self.value({'enum': [member]}) for member in value)} {end}"

    def word(self, case: Node) -> str | None:
        """A boolean or null, as JSON or Python spells it. None for another type."""
        if not (values := _WORDS.get(case["type"])):
            return None
        return self._rules.any_of(literal(spell(v)) for v in case.get("enum", values) for spell in (json.dumps, str))

    def _string(self, case: Node) -> str:
        rules = self._rules
        if quote := self._style.raw_quote:
            return f"{rules.markup(Markup(quote))} {rules.text_through(quote, case)}"
        if case.keys() == {"type"}:
            return rules.terminal(_PYTHON_STRING)
        simple = (text for text in case.get("enum", ()) if repr(text) == f"'{text}'")
        return rules.any_of([self._json(case), *(literal(repr(text)) for text in simple)])

    def _items(self, case: Node) -> str:
        items = {} if "prefixItems" in case else case.get("items", {})
        least, most = case.get("minItems", 0), 0 if items is False else case.get("maxItems")
        if most == 0:
            return ""
        item, comma = self.value(items), self._rules.markup(Markup(COMMA))
        more = f"{{{max(0, least - 1)},{'' if most is None else most - 1}}}" if most != 1 else None
        return f"({item} {f'({comma} {item}){more}' if more else ''}){'' if least else '?'}"

    def _members(self, case: Node, key: Markup, value: Callable[[Node], str], separator: str) -> str:
        """A rule's parameter has a bit for each key that has been written. Required keys have the low bits."""
        rules, listed, others = self._rules, case.get("properties", {}), other_members(case)
        needed = dict.fromkeys(case.get("required", ()))
        nodes = {**listed, **{name: others for name in needed if name not in listed}}
        required = [name for name in nodes if name in needed]
        names = [name for name in dict.fromkeys([*required, *nodes]) if nodes[name] is not False or name in needed]
        is_quoted = key.write().startswith('"')
        spelled = [literal(json.dumps(name, ensure_ascii=False)[1:-1] if is_quoted else name) for name in nodes]
        terminals = dict(zip(nodes, spelled, strict=True))
        members = [rules.rule(f"{rules.markup(key, terminals[name])} {value(nodes[name])}") for name in names]
        tracked, untracked = members[:_MAX_TRACKED_KEYS], members[_MAX_TRACKED_KEYS:]
        if others is not False:
            any_key = _OTHER_QUOTED_KEY if is_quoted else _OTHER_BARE_KEY
            other_key = rules.terminal(f"{any_key} & ~({' | '.join(spelled)})") if spelled else any_key
            untracked.append(rules.rule(f"{rules.markup(key, other_key)} {value(others)}"))
        return self._in_any_order(tracked, untracked, min(len(required), len(tracked)), separator)

    def _in_any_order(self, tracked: list[str], untracked: list[str], num_required: int, separator: str) -> str:
        rules = self._rules
        comma, rest = rules.markup(Markup(separator)) if separator else "", rules.new_name()
        if not tracked:
            other = untracked and rules.any_of(untracked)
            return rules.rule(f"({other} ({comma} {other})*)?" if other else '""')
        firsts = [f"{member} {rest}::0x0" for member in untracked] + ([] if num_required else ['""'])
        steps = [f'"" %if is_ones([0:{num_required}])' if num_required else '""']
        steps += [f"{comma} {member} {rest}::_" for member in untracked]
        for bit, member in enumerate(tracked):
            must_wait = self._keeps_order and 0 < bit < num_required
            condition = f"and(bit_clear({bit}), bit_set({bit - 1}))" if must_wait else f"bit_clear({bit})"
            steps.append(f"{comma} {member} {rest}::set_bit({bit}) %if {condition}")
            firsts += [] if must_wait else [f"{member} {rest}::{hex(1 << bit)}"]
        rules.define(f"{rest}::_", "\n | ".join(steps))
        return rules.any_of(firsts)


def _has_members(case: Node) -> bool:
    """Whether it is an object or a list that has schemas inside, and no keyword that only llguidance can enforce."""
    inner = case.get("properties") or case.get("items") or case.get("additionalProperties")
    return bool(inner) and case.keys() <= _HANDLED.get(case["type"], set())
