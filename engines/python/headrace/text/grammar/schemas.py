"""A JSON Schema that has been simplified to the few keywords that a grammar enforces."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from headrace.text.grammar.rules import LARK_KEYWORD

Node = Any
"""A simplified schema: a dict, or False if no value fits."""

KEYWORDS = {  # By the type that they restrict.
    "object": {"properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"minLength", "maxLength", "pattern", "format", LARK_KEYWORD},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "boolean": set(),
    "null": set(),
}
KEYWORDS["integer"] = KEYWORDS["number"]
COMBINATIONS = {"anyOf", "oneOf", "allOf", "$ref"}

_MAX_PASSES = 16


@dataclass(frozen=True)
class Schema:
    """A `$ref` is always `#/$defs/` and a key of `definitions`."""

    root: Node
    definitions: dict[str, Node]

    def cases(self, node: Node) -> list[Node]:
        """Alternatives that have one `type` each. Beside other keywords, a combination is passed over."""
        return [case for leaf in self._leaves(node) for case in _by_type(leaf)]

    def cases_of_key(self, key: str) -> list[Node]:
        nodes = (case.get("properties", {}).get(key, other_members(case)) for case in self._objects)
        return [case for node in nodes for case in self.cases(node)]

    def is_combination(self, node: Node) -> bool:
        """Whether `cases` would pass over something."""
        return any(leaf.keys() & COMBINATIONS for leaf in self._leaves(node))

    def never_ends(self) -> bool:
        """Whether it is certain that no finite value fits. A grammar would then make a model write for ever."""
        finite: set[str] = set()

        def can_end(node: Node) -> bool:
            if node is False or ("$ref" in node and node["$ref"].rpartition("/")[2] not in finite):
                return False
            needed = [node.get("properties", {}).get(key, {}) for key in node.get("required", ())]
            parts = {"object": needed, "array": [node.get("items", {})] if node.get("minItems") else []}
            if "prefixItems" not in node and not any(all(map(can_end, parts.get(kind, ()))) for kind in types_of(node)):
                return False
            return "anyOf" not in node or any(map(can_end, node["anyOf"]))

        for _ in range(_MAX_PASSES):
            num_before = len(finite)
            finite.update(key for key, node in reversed(self.definitions.items()) if key in finite or can_end(node))
            if can_end(self.root) or len(finite) == num_before:
                return not can_end(self.root)
        return False

    @cached_property
    def _objects(self) -> list[Node]:
        return [case for case in self.cases(self.root) if case["type"] == "object"]

    def _leaves(self, node: Node) -> Iterator[Node]:
        pending, seen = [node], set()
        while pending:
            if (node := pending.pop()) is False or id(node) in seen:
                continue
            seen.add(id(node))
            if node.keys() == {"$ref"}:
                pending.append(self.definitions[node["$ref"].rpartition("/")[2]])
            elif node.keys() == {"anyOf"}:
                pending += reversed(node["anyOf"])
            else:
                yield node


ANY_ARGUMENTS = Schema({"type": "object"}, {})


def other_members(case: Node) -> Node:
    """What a key that the object does not list may have, whichever pattern it matches."""
    patterns = [*case.get("patternProperties", {}).values()]
    others = case.get("additionalProperties", False if patterns else {})
    return {"anyOf": [*patterns, others]} if patterns else others


def type_of(value: Any) -> str:
    types = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer", float: "number"}
    return types.get(type(value), "null")


def types_of(node: Node) -> list[str]:
    given = node.get("type", [kind for kind in KEYWORDS if kind != "integer"])
    return given if isinstance(given, list) else [given]


def _by_type(node: Node) -> Iterator[Node]:
    for kind in types_of(node):
        case = {"type": kind, **{key: value for key, value in node.items() if key in KEYWORDS[kind]}}
        if "enum" in node:
            case["enum"] = [
                v for v in node["enum"] if type_of(v) == kind or (kind, type_of(v)) == ("number", "integer")
            ]
        if case.get("enum", True):
            yield case
