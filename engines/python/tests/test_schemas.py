"""Schemas as pydantic and zod write them."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import random
import uuid
from typing import Annotated, Any, Literal, NamedTuple

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, Field

from chat_templates import FAMILIES
from grammars import accepts, runner_of, tool_grammar
from headrace.contracts.errors import InvalidRequestError
from headrace.text.request import Constraint, ToolDefinition, Tools
from headrace.text.tool_calls.forms import detect_form


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    name: str


class Tree(BaseModel):
    name: str
    children: list["Tree"] = []


class Open(BaseModel, extra="allow"):
    a: int


class Point(NamedTuple):
    x: int
    y: float


ID = "123e4567-e89b-42d3-a456-426614174000"
TYPES = [
    *[(str, "a"), (int, -1), (float, 1.5), (bool, True), (None, None), (Any, {"a": [1]}), (bytes, "a")],
    *[(str | None, None), (int | str, 1), (Literal["a", 1, True], True), (Colour, "red"), (Colour | None, "blue")],
    *[(list[int], [1]), (set[str], ["a"]), (tuple[int, str], [1, "a"]), (tuple[int, ...], [1]), (Point, [1, 2.5])],
    *[(dict, {"a": 1}), (dict[str, Any], {"a": 1}), (dict[int, str], {"1": "a"}), (dict[Colour, int], {"blue": 1})],
    *[(dict[uuid.UUID, int], {ID: 1}), (dict[Literal["a"], int], {"a": 1}), (dict[str, Cat], {"a": {"kind": "cat"}})],
    (dict[Annotated[str, Field(pattern="^x")], int], {"xy": 1}),
    (Annotated[dict[str, int], Field(min_length=1)], {"a": 1}),
    *[(datetime.datetime, "2020-01-02T03:04:05Z"), (datetime.date, "2020-01-02"), (datetime.timedelta, "P1D")],
    *[(uuid.UUID, ID), (pydantic.UUID4, ID), (pathlib.Path, "a/b"), (pydantic.SecretStr, "a"), (decimal.Decimal, 1.5)],
    *[(pydantic.HttpUrl, "https://example.org/"), (ipaddress.IPv4Address, "10.0.0.1"), (pydantic.JsonValue, [1])],
    *[(pydantic.IPvAnyAddress, "::1"), (pydantic.PositiveInt, 1), (pydantic.confloat(ge=0, le=1), 0.5)],
    (pydantic.condecimal(max_digits=5, decimal_places=2), 1.25),
    *[(pydantic.constr(min_length=1, pattern=r"^\w+$"), "a_1"), (pydantic.conlist(int, min_length=2), [1, 2])],
    (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "dog", "name": "Rex"}),
    (list[Annotated[Cat | Dog, Field(discriminator="kind")]] | None, [{"kind": "cat", "lives": 1}]),
    *[(Cat | Dog, {"kind": "cat"}), (Tree, {"name": "a", "children": [{"name": "b"}]}), (Open, {"a": 1, "b": 2})],
    (Annotated[Cat, Field(description="A cat.")], {"kind": "cat"}),
]
CORPUS = [
    *json.loads((pathlib.Path(__file__).parents[3] / "tests/samples/zod-schemas.json").read_bytes()),
    *(
        (f"pydantic {number}", pydantic.create_model("M", v=(kind, ...)).model_json_schema(), {"v": value})
        for number, (kind, value) in enumerate(TYPES)
    ),
]
each_schema = pytest.mark.parametrize(("schema", "value"), [pytest.param(*case, id=name) for name, *case in CORPUS])
LINES = {"properties": {"path": {"type": "string"}, "start": {"type": "integer"}, "end": {"type": "integer"}}}


def grammar_for(schema):
    return tool_grammar("hermes", constraint=Constraint("json", schema, "response_format"))


def fits(schema, value):
    return accepts("hermes", grammar_for(schema), json.dumps(value))


def random_sentence(grammar, draw):
    """Of printable ASCII, with a taste for whatever closes a value. None if it does not end soon."""
    tokenizer, matcher, text = runner_of("hermes").tokenizer, grammar.copy(), ""
    ids = {chr(code): tokenizer.encode(chr(code), add_special_tokens=False)[0] for code in range(32, 127)}
    while len(text) < 150:
        bits = int.from_bytes(matcher.allowed(), "little")
        if bits >> min(tokenizer.end_token_ids) & 1:
            return text
        allowed = [character for character, token_id in ids.items() if bits >> token_id & 1]
        (character,) = draw.choices(allowed, [12 if character in '"]},' else 1 for character in allowed])
        matcher.advance(ids[character])
        text += character
    return None


@each_schema
def test_an_ordinary_schema_allows_its_example_and_only_values_that_fit(schema, value):
    assert fits(schema, value)
    draw, validator = random.Random(0), jsonschema.validators.validator_for(schema)(schema)
    for text in filter(None, (random_sentence(grammar_for(schema), draw) for _ in range(3))):
        errors = [error for error in validator.iter_errors(json.loads(text)) if error.validator != "uniqueItems"]
        assert not errors, text


@pytest.mark.parametrize("name", ["qwen_xml", "glm", "gemma4", "lfm2"])
def test_every_notation_takes_the_ordinary_schemas_as_required_tools(name):
    for label, schema, value in CORPUS:
        grammar = tool_grammar(name, Tools([ToolDefinition("f", parameters=schema)], is_required=True))
        assert accepts(name, grammar, detect_form(FAMILIES[name].template).write([("f", value)])), label


def test_an_optional_key_may_come_anywhere_but_only_once():
    schema = {**LINES, "type": "object", "required": ["path"]}
    assert fits(schema, {"end": 2, "path": "a", "start": 1})
    assert not accepts("hermes", grammar_for(schema), '{"path": "a", "end": 2, "end": 2}')


def test_the_required_keys_of_a_constraint_keep_their_order():
    assert not fits({**LINES, "type": "object", "required": ["start", "end"]}, {"end": 2, "start": 1})


def test_a_one_of_leaves_no_object_open():
    pet = Annotated[Cat | Dog, Field(discriminator="kind")]
    schema = pydantic.create_model("M", v=(pet, ...)).model_json_schema()
    assert not fits(schema, {"v": {"kind": "cat"}, "invented": 1})
    assert not fits(schema, {"v": {"kind": "cat", "invented": 1}})


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"not": {"type": "string"}}, "not"),
        ({"oneOf": [{"type": "string"}, {"maxLength": 2}]}, "oneOf"),
        ({"type": "string", "pattern": "(?=a)"}, "pattern"),
        ({"type": "string", "pattern": "^a{5}$", "maxLength": 2}, "pattern|maxLength"),
        ({"type": "object", "propertyNames": {"format": "email"}}, "propertyNames"),
        ({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, r"\$ref"),
        ({"type": "object", "properties": {"a": False}, "required": ["a"]}, "no value"),
        ({"type": "array", "items": {"type": "null"}, "minItems": 3, "maxItems": 2}, "minItems"),
        ({"type": "object", "properties": []}, "properties"),
        ({"type": "integer", "minimum": 2**63}, "minimum"),
        ({"$ref": "#"}, r"\$ref"),
    ],
)
def test_a_refusal_names_the_keyword(schema, keyword):
    with pytest.raises(InvalidRequestError, match=keyword):
        grammar_for(schema)


def test_under_auto_one_unenforceable_tool_costs_only_its_own_schema():
    broken = {"properties": {"a": {"type": "string", "pattern": "(["}}}
    offered = [ToolDefinition(f"f{number}", parameters=broken if number == 2 else LINES) for number in range(5)]
    grammar = tool_grammar("hermes", Tools(offered))
    assert accepts("hermes", grammar, FAMILIES["hermes"].rendered([("f2", {"b": 1})]))
    assert not accepts("hermes", grammar, FAMILIES["hermes"].rendered([("f3", {"b": 1})]))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_custom_tools_grammar_holds_in_every_form(name):
    lark = 'start: "BEGIN" LF line+ "END" LF?\nline: "+" /(.*)/ LF -> added // A comment.\n%import common.LF\n'
    schema = {"properties": {"input": {"type": "string"}}, "required": ["input"]}
    grammar = tool_grammar(name, Tools([ToolDefinition("f", parameters=schema, input_grammar=lark)]))

    def allows(text):
        return accepts(name, grammar, detect_form(FAMILIES[name].template).write([("f", {"input": text})]))

    assert allows('BEGIN\n+say "hi" \\ é\n+\nEND\n')
    assert allows("BEGIN\n+a\nEND")
    assert not allows("BEGIN\n-a\nEND")


def test_a_choice_of_required_keys_leaves_the_object_closed_and_unordered():
    schema = {**LINES, "type": "object", "anyOf": [{"required": ["start"]}, {"required": ["end"]}]}
    assert fits(schema, {"end": 2, "path": "a"})
    assert not fits(schema, {"path": "a"})
    assert not fits(schema, {"end": 2, "invented": 1})


@pytest.mark.parametrize("siblings", [{"type": "object"}, {"allOf": [{"type": "object"}]}])
def test_references_with_siblings_do_not_grow_exponentially(siblings):
    members = [{key: {"$ref": f"#/$defs/{level + 1}", **siblings} for key in "ab"} for level in range(40)]
    levels = {str(level): {"type": "object", "properties": own} for level, own in enumerate([*members, {}])}
    tools = Tools([ToolDefinition("f", parameters={"$defs": levels, **levels["0"]})])
    assert accepts("hermes", tool_grammar("hermes", tools), FAMILIES["hermes"].rendered([("f", {"a": {"b": {}}})]))


@pytest.mark.parametrize("name", ["gemma4", "lfm2"])
def test_a_constant_object_is_enforced_in_other_notations(name):
    tools = Tools([ToolDefinition("f", parameters={"properties": {"a": {"const": {"k": [True, "b"]}}}})])
    grammar, rendered = tool_grammar(name, tools), FAMILIES[name].rendered
    assert accepts(name, grammar, rendered([("f", {"a": {"k": [True, "b"]}})]))
    assert not accepts(name, grammar, rendered([("f", {"a": {"k": [True]}})]))


def test_a_required_custom_tool_with_a_recursive_grammar_still_needs_its_input():
    schema = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    tool = ToolDefinition("f", parameters=schema, input_grammar='start: "(" start ")" | "x"')
    grammar, rendered = tool_grammar("hermes", Tools([tool], is_required=True)), FAMILIES["hermes"].rendered
    assert accepts("hermes", grammar, rendered([("f", {"input": "(x)"})]))
    assert not accepts("hermes", grammar, rendered([("f", {})]))
