"""Rewrites a JSON Schema, as pydantic, zod and people write it, into the few keywords that a grammar enforces."""

import json
import math
import re
from collections.abc import Mapping
from itertools import permutations
from typing import Any, NamedTuple
from urllib.parse import unquote

from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.turns import checkpoint
from headrace.text.grammar.rules import LARK_KEYWORD
from headrace.text.grammar.schemas import ANY_ARGUMENTS, COMBINATIONS, KEYWORDS, Node, Schema, types_of
from headrace.text.request import ToolDefinition, Tools

_KEPT = {"type", "enum", *COMBINATIONS}.union(*KEYWORDS.values()) - {LARK_KEYWORD}
_UNENFORCEABLE = {"not", "if", "contains", "dependentRequired", "dependentSchemas", "dependencies", "$dynamicRef"}
_SHAPES = {
    **dict.fromkeys(("properties", "patternProperties"), dict),
    **dict.fromkeys(("required", "enum", "anyOf", "oneOf", "allOf", "prefixItems"), list),
    **dict.fromkeys(("minItems", "maxItems", "minLength", "maxLength"), int),
    **dict.fromkeys(("pattern", "format", "$ref"), str),
}
_FORMATS = {"date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_LOOK_AROUND = re.compile(r"\(\?<?[=!]")
_LARGEST_BOUND = 1e15  # Beyond it llguidance finds no pattern for a range of floats.
_MAX_COMPARED_CASES = 64


class _Reference(NamedTuple):
    pointer: str
    closes: bool
    tag: str | None = None  # A discriminator, which pydantic needs even if it has a default.


def schemas_of(tools: Tools) -> dict[str, Schema]:
    return {tool.name: _arguments_schema(tool, tools.is_required) for tool in tools.offered}


def _arguments_schema(tool: ToolDefinition, is_required: bool) -> Schema:
    """Unless the call is required or the tool is strict, whatever cannot be enforced is left out."""
    given = dict(tool.parameters or {"properties": {}})
    if given.get("properties") == {} and not given.keys() & {"additionalProperties", "patternProperties", "required"}:
        given["additionalProperties"] = bool(given.keys() & {*COMBINATIONS, "minProperties"})
    is_strict = is_required or tool.is_strict
    try:
        schema = simplified({**given, "type": "object"}, "tools", is_strict)
    except InvalidRequestError as error:
        if is_strict:
            raise InvalidRequestError(f"{error} (in the tool {tool.name})", "tools") from error
        return ANY_ARGUMENTS
    if tool.input_grammar:
        schema.root["properties"]["input"][LARK_KEYWORD] = tool.input_grammar
    return schema


def simplified(document: Any, field: str, is_strict: bool = True) -> Schema:
    try:
        return _Simplifier(document, field, is_strict).schema()
    except RecursionError as error:
        raise InvalidRequestError(f"`{field}` is nested too deeply.", field) from error


class _Simplifier:
    """Closes an object that lists its properties. JSON Schema allows others, but authors expect none."""

    def __init__(self, document: Any, field: str, is_strict: bool) -> None:
        self._document, self._field, self._is_strict = document, field, is_strict
        self._keys: dict[_Reference, str] = {}
        self._pending: list[_Reference] = []
        self._num_nodes_left = len(json.dumps(document))  # Merging copies schemas, which could grow exponentially.

    def schema(self) -> Schema:
        root, definitions = self._node(self._document, closes=True), {}
        while self._pending:
            pointer, closes, tag = reference = self._pending.pop()
            definitions[self._keys[reference]] = _requiring(tag, self._node(self._target(pointer), closes))
        if (schema := Schema(root, definitions)).never_ends():
            raise self._refusal("no value fits: a required `$ref` leads back to itself, or a required part is `false`")
        return schema

    def _node(self, given: Any, closes: bool) -> Node:
        """`closes` is False where another schema may list further properties of the same object."""
        checkpoint()
        self._num_nodes_left -= 1
        if self._num_nodes_left < 0:
            raise self._refusal("`allOf` and `$ref` expand to too many schemas")
        if isinstance(given, bool) or (isinstance(given, dict) and given.get("not") == {}):
            return {} if given is True else False
        given = self._checked(given)
        if given.get("nullable") is True:
            return {"anyOf": [self._node({**given, "nullable": False}, closes), {"type": "null"}]}
        tag = given["discriminator"].get("propertyName") if isinstance(given.get("discriminator"), dict) else None
        if isinstance(tag, str) and given.keys() & _KEPT <= {"oneOf", "type"} and "oneOf" in given:
            return {"anyOf": [self._tagged(case, closes, tag) for case in given["oneOf"]]}
        node = {key: value for key, value in self._rewritten(given).items() if key in _KEPT}
        if node.keys() & COMBINATIONS:
            return self._combination(node, closes)
        return self._with_members(node, closes)

    def _checked(self, given: Any) -> dict[str, Any]:
        if not isinstance(given, dict):
            raise self._refusal(f"a schema is an object or a boolean, not {str(given)[:40]!r}")
        problems = dict.fromkeys(given.keys() & _UNENFORCEABLE, "is not supported")
        problems |= {
            key: "is malformed" for key, shape in _SHAPES.items() if not isinstance(given.get(key, shape()), shape)
        }
        if not all(isinstance(kind, str) and kind in KEYWORDS for kind in types_of(given)):
            problems["type"] = "names no type"
        if "required" not in problems and not all(isinstance(name, str) for name in given.get("required", ())):
            problems["required"] = "is malformed"
        if _LOOK_AROUND.search(str(given.get("pattern"))) and str(given.get("format")) not in _FORMATS:
            problems["pattern"] = "has look-around"
        for least, most in (("minItems", "maxItems"), ("minLength", "maxLength")):
            if not problems and not 0 <= given.get(least, 0) <= given.get(most, math.inf):
                problems[least] = f"must be from 0 to `{most}`"
        for key, sign in {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}.items():
            if isinstance(given.get(key), int | float) and sign * given[key] > _LARGEST_BOUND:
                problems[key] = "is too far from zero"
        if problems and self._is_strict:
            raise self._refusal(f"`{min(problems)}` {problems[min(problems)]}")
        return {key: value for key, value in given.items() if key not in problems}

    def _rewritten(self, given: dict[str, Any]) -> dict[str, Any]:
        """Replaces keywords that have a simpler equivalent, and drops those that restrict nothing."""
        node = dict(given)
        if "const" in node:
            node["enum"] = [node["const"]]
        if node.get("format") not in _FORMATS:
            node.pop("format", None)
        elif _LOOK_AROUND.search(node.get("pattern", "")):  # zod spells its formats out.
            del node["pattern"]
        if isinstance(node.get("items"), list):
            node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
        for key in node.keys() & KEYWORDS["number"]:
            if isinstance(node[key], float):
                node[key] = min(max(node[key], -_LARGEST_BOUND), _LARGEST_BOUND)
        if node.get("unevaluatedProperties") is False and not node.keys() & COMBINATIONS:
            node.setdefault("additionalProperties", False)
        if node.get("properties") and not self._is_strict:
            node = {key: value for key, value in node.items() if key not in ("minProperties", "maxProperties")}
        return self._with_property_names(node) if "propertyNames" in node else node

    def _with_property_names(self, node: dict[str, Any]) -> dict[str, Any]:
        names = self._resolved(node["propertyNames"])
        limits = {key: names[key] for key in names.keys() & {*_KEPT, "const"} - {"type"}}
        values, is_alone = node.get("additionalProperties", True), not node.keys() & {"properties", "patternProperties"}
        if not limits:
            return node
        if is_alone and isinstance(listed := [limits["const"]] if "const" in limits else limits.get("enum"), list):
            return {**node, "properties": dict.fromkeys(map(str, listed), values), "additionalProperties": False}
        if is_alone and (pattern := _key_pattern(limits)):
            return {**node, "patternProperties": {pattern: values}, "additionalProperties": False}
        if self._is_strict:
            raise self._refusal("`propertyNames` may have only an `enum`, a `pattern` or lengths")
        return node

    def _combination(self, node: dict[str, Any], closes: bool) -> Node:
        own = {key: value for key, value in node.items() if key not in COMBINATIONS}
        if node.keys() == {"$ref", "type"} and self._resolved({"$ref": node["$ref"]}).get("type") == node["type"]:
            return self._reference(node["$ref"], closes)
        if merged := self._merged(node, own):
            return self._node(merged, closes)
        if "oneOf" in node and "anyOf" not in node and (not self._is_strict or self._are_disjoint(node["oneOf"])):
            node["anyOf"] = node.pop("oneOf")
        keys = node.keys() & COMBINATIONS
        if keys == {"anyOf"} and own.keys() <= {"type"}:
            # Leaving a case out only narrows the answer. pydantic gives a Decimal such a case, beside a number.
            cases = [own | case if isinstance(case, dict) else case for case in node["anyOf"]]
            usable = [case for case in cases if not (self._is_strict and _is_unenforceable_text(case))]
            return {"anyOf": [self._node(case, closes) for case in usable or cases]}
        if keys == {"anyOf"} and all(isinstance(c, dict) and c.keys() & _KEPT == {"required"} for c in node["anyOf"]):
            lists = (self._checked(case).get("required", []) for case in node["anyOf"])
            return {
                "anyOf": [self._node({**own, "required": own.get("required", []) + more}, closes) for more in lists]
            }
        if keys == {"$ref"} and not own:
            return self._reference(node["$ref"], closes)
        typed = (part["type"] for part in map(self._resolved, node.get("allOf", ())) if part.get("type") in [*KEYWORDS])
        own |= {} if "type" in own or not (kind := next(typed, None)) else {"type": kind}
        parts = {key: [self._node(case, closes=False) for case in node[key]] for key in keys - {"$ref"}}
        return (
            self._with_members(own, closes=False)
            | parts
            | (self._reference(node["$ref"], False) if "$ref" in node else {})
        )

    def _merged(self, node: dict[str, Any], own: dict[str, Any]) -> dict[str, Any] | None:
        """One schema for `allOf`, or for a `$ref` with siblings, if no keyword or property is given twice."""
        if node.keys() & {"anyOf", "oneOf"} or not (own or "allOf" in node):
            return None
        parts = [*node.get("allOf", ()), *([{"$ref": node["$ref"]}] if "$ref" in node else ())]
        if len(parts) == 1 and not own:
            return parts[0] if isinstance(parts[0], dict) else None
        merged = dict(own)
        for part in map(self._resolved, parts):
            if part.keys() & COMBINATIONS or (part.get("properties") and "$ref" in node and own.keys() - {"type"}):
                return None
            for key, value in self._checked(part).items():
                if key == "properties" and not value.keys() & merged.get(key, {}).keys():
                    merged[key] = merged.get(key, {}) | value
                elif key == "required":
                    merged[key] = merged.get(key, []) + value
                elif merged.setdefault(key, value) != value and key in {*_KEPT, "const"}:
                    return None
        return merged

    def _with_members(self, node: dict[str, Any], closes: bool) -> Node:
        for key in node.keys() & {"properties", "patternProperties"}:
            node[key] = {name: self._node(member, closes) for name, member in node[key].items()}
        for key in node.keys() & {"items", "additionalProperties"}:
            node[key] = self._node(node[key], closes)
        if "prefixItems" in node:
            node["prefixItems"] = [self._node(member, closes) for member in node["prefixItems"]]
        listed = node.get("properties", {})
        is_plain = listed and not node.keys() & {"additionalProperties", "patternProperties", "minProperties"}
        if closes and is_plain and all(name in listed for name in node.get("required", ())):
            node["additionalProperties"] = False
        return node

    def _are_disjoint(self, cases: list[Any]) -> bool:
        """Whether a value that is written for one case can never fit another."""
        resolved = [self._resolved(case) for case in cases]
        return len(cases) <= _MAX_COMPARED_CASES and all(self._excludes(*pair) for pair in permutations(resolved, 2))

    def _excludes(self, written: dict[str, Any], other: dict[str, Any], depth: int = 0) -> bool:
        written, other = self._checked(written), self._checked(other)
        types = [{"number" if kind == "integer" else kind for kind in types_of(node)} for node in (written, other)]
        mine, others = ([node["const"]] if "const" in node else list(node.get("enum", ())) for node in (written, other))
        if not types[0] & types[1] or (mine and others and not any(value in others for value in mine)):
            return True
        own, theirs = written.get("properties", {}), other.get("properties", {})
        if depth or types[0] != {"object"} or not own:
            return False
        is_closed = written.get("additionalProperties", False) is False and "patternProperties" not in written
        tags = (name for name in written.get("required", ()) if name in own and name in theirs)
        return (is_closed and any(name not in own for name in other.get("required", ()))) or any(
            self._excludes(self._resolved(own[name]), self._resolved(theirs[name]), depth + 1) for name in tags
        )

    def _tagged(self, case: Any, closes: bool, tag: str) -> Node:
        if isinstance(case, dict) and case.keys() & _KEPT == {"$ref"}:
            return self._reference(str(case["$ref"]), closes, tag)
        return _requiring(tag, self._node(case, closes))

    def _reference(self, pointer: str, closes: bool, tag: str | None = None) -> Node:
        if (reference := _Reference(pointer, closes, tag)) not in self._keys:
            self._keys[reference] = f"d{len(self._keys)}"
            self._pending.append(reference)
        return {"$ref": f"#/$defs/{self._keys[reference]}"}

    def _resolved(self, given: Any) -> dict[str, Any]:
        """Follows one `$ref`."""
        if isinstance(given, dict) and given.keys() & _KEPT == {"$ref"}:
            given = self._target(str(given["$ref"]))
        return given if isinstance(given, dict) else {}

    def _target(self, pointer: str) -> Any:
        start, *steps = unquote(pointer).split("/")
        target = self._document if start == "#" else None
        for step in (step.replace("~1", "/").replace("~0", "~") for step in steps):
            members = (
                dict(zip(map(str, range(len(target))), target, strict=True)) if isinstance(target, list) else target
            )
            target = members.get(step) if isinstance(members, Mapping) else None
        if target is None and self._is_strict:
            raise self._refusal(f"`$ref` {pointer[:100]!r} points to nothing in this schema")
        return True if target is None else target

    def _refusal(self, cause: str) -> InvalidRequestError:
        return InvalidRequestError(f"`{self._field}` cannot be enforced: {cause}", self._field)


def _requiring(tag: str | None, node: Node) -> Node:
    is_optional = node and tag in node.get("properties", {}) and tag not in node.get("required", ())
    return {**node, "required": [tag, *node.get("required", ())]} if is_optional else node


def _is_unenforceable_text(case: Any) -> bool:
    return isinstance(case, dict) and "format" not in case and bool(_LOOK_AROUND.search(str(case.get("pattern"))))


def _key_pattern(limits: dict[str, Any]) -> str | None:
    if limits.keys() - {"format"} == {"pattern"} and not _LOOK_AROUND.search(str(limits["pattern"])):
        return str(limits["pattern"])
    if limits.keys() <= {"minLength", "maxLength"}:
        return f"^.{{{limits.get('minLength', 0)},{limits.get('maxLength', '')}}}$"
    return "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$" if limits == {"format": "uuid"} else None
