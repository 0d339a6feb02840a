"""Schemas, patterns, grammars and function calls."""

import json
import re
from functools import partial

import jsonschema
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from harness import CHAT, TEXT, Server, assert_refused, at_once, user

FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": False}
GUESTS = {
    "type": "object",
    "properties": {"guests": {"type": "integer", "minimum": 1, "maximum": 20}},
    "required": ["guests"],
}
BOOK = {"type": "function", "function": {"name": "book_table", "description": "Books a table.", "parameters": GUESTS}}
CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 12}}, "required": ["city"]}
WEATHER = {
    "type": "function",
    "function": {"name": "get_weather", "description": "Tells the weather.", "parameters": CITY},
}


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


def both_ways(server, **body):
    """The choice, which the client's own joining of the stream must equal."""
    body = {"model": "any", "temperature": 0, "max_tokens": 200, **body}
    whole = server.openai.chat.completions.create(**body).choices[0]
    state = ChatCompletionStreamState()
    for chunk in server.openai.chat.completions.create(**body, stream=True):
        state.handle_chunk(chunk)

    def essence(choice):
        calls = [
            (each.function.name, each.function.arguments, bool(each.id)) for each in choice.message.tool_calls or ()
        ]
        return choice.finish_reason, choice.message.content or "", getattr(choice.message, "reasoning", None), calls

    assert essence(state.current_completion_snapshot.choices[0]) == essence(whole)
    return whole


def test_a_named_call_has_an_id_and_its_arguments_as_a_string(smol):
    named = {"type": "function", "function": {"name": "book_table"}}
    choice = both_ways(smol, messages=user("Hello."), tools=[WEATHER, BOOK], tool_choice=named)
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "book_table")
    assert call.id.startswith("call_")
    jsonschema.validate(json.loads(call.function.arguments), GUESTS)


def test_a_required_call_is_of_an_offered_function_at_any_temperature(smol):
    body = {"tools": [WEATHER, BOOK], "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 150}
    choices = smol.json(CHAT, messages=user("Hello."), n=8, temperature=2, seed=1, **body)["choices"]
    calls = [call for each in choices for call in each["message"]["tool_calls"]]
    assert len({each["id"] for each in calls}) == len(calls) == 8
    for call in (each["function"] for each in calls):
        jsonschema.validate(json.loads(call["arguments"]), {"book_table": GUESTS, "get_weather": CITY}[call["name"]])


def test_functions_are_described_where_the_template_has_no_place_for_them(smol):
    def prompt(**body):
        return smol.json("/chat_tokenize", messages=user("Hello."), **body)["templated_text"]

    assert all(word in prompt(tools=[BOOK]) for word in ("book_table", "Books a table.", "guests", "<tool_call>"))
    assert prompt(tools=[BOOK], tool_choice="none") == prompt()
    assert_refused(
        smol.post(CHAT, messages=user("a"), tools=[BOOK], tool_choice={"function": {"name": "x"}}), "tool_choice"
    )


def test_qwen_reasons_and_then_chooses_to_call():
    with Server(["Qwen/Qwen3-0.6B", "-o", "option.quantize=int8", "-o", "option.max_model_len=1024"]) as server:
        body = {"tools": [WEATHER, BOOK], "max_tokens": 400}
        asked = user("What is the weather in Paris?")
        message = both_ways(server.ready(), messages=asked, **body).message
        (call,) = message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Paris"})
        assert (message.content, "Paris" in message.reasoning, "think>" in message.reasoning) == (None, True, False)
        turns = [*asked, message, {"role": "tool", "tool_call_id": call.id, "content": "31 degrees"}]
        last = both_ways(server, messages=turns, reasoning_effort="none", **body)
        assert (last.finish_reason, "31" in last.message.content) == ("stop", True)


def test_white_space_is_bounded_however_much_it_is_favoured(smol):
    bias = {smol.json("/tokenize", prompt=each)["tokens"][0]: 100 for each in " \n"}
    choice = both_ways(smol, messages=user("Is it?"), logit_bias=bias, **with_schema(FLAG))
    assert choice.finish_reason == "stop"
    jsonschema.validate(json.loads(choice.message.content), FLAG)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "pattern": "(["},
        {"not": {"type": "string"}},
        {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "uniqueItems": True},
        {"$ref": "#/nowhere"},
        {"$ref": "file:///schema.json"},
        {"type": "mystery"},
        {"type": "integer", "minimum": 3, "maximum": 2},
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_schema_that_cannot_be_enforced_is_refused(smol, schema, stream):
    assert_refused(smol.post(CHAT, messages=user("a"), stream=stream, **with_schema(schema)), "response_format")


@pytest.mark.parametrize(
    ("body", "pattern"),
    [
        ({"guided_regex": r"é🦒\d{2}"}, r"é🦒\d{2}"),
        ({"guided_choice": ["a b", 'say "no"']}, 'a b|say "no"'),
        ({"guided_json": json.dumps({"enum": [1, None]})}, "1|null"),
        ({"guided_grammar": 'root ::= "(" root ")" | "x"'}, r"\(*x\)*"),
        ({"grammar": 'root ::= [a-c]{2} "!"'}, "[a-c]{2}!"),
        ({"structured_outputs": {"grammar": 'start: "yes" | "no"'}}, "yes|no"),
        ({"structured_outputs": {"regex": "a/b"}, "min_tokens": 9, "ignore_eos": True}, "a/b"),
        ({"json_schema": {"type": "boolean"}}, "true|false"),
    ],
)
def test_each_field_constrains_a_text_in_each_dialect(smol, body, pattern):
    assert re.fullmatch(pattern, smol.text("Hello", max_tokens=60, **body))
    assert re.fullmatch(pattern, smol.json("/invocations", inputs="Hello", parameters=body)["generated_text"])


def test_the_client_parses_a_nested_model(smol):
    class Pet(pydantic.BaseModel):
        is_cat: bool

    class Owner(pydantic.BaseModel):
        age: int = pydantic.Field(ge=1, le=99)
        pets: list[Pet] = pydantic.Field(min_length=1, max_length=2)

    answer = smol.openai.chat.completions.parse(model="any", messages=user("Who?"), response_format=Owner, seed=1)
    assert isinstance(answer.choices[0].message.parsed.pets[0], Pet)


def test_two_constraints_are_refused(smol):
    assert_refused(
        smol.post(TEXT, prompt="a", guided_regex="a", **with_schema(FLAG)), "guided_regex", "response_format"
    )


def test_hard_grammars_harm_no_other_request(smol):
    chain = {f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(3000)} | {"d3000": {}}
    hard = [{"guided_regex": "a?" * 2000 + "a" * 2000}, {"guided_json": {"$defs": chain, "$ref": "#/$defs/d0"}}]
    hard += [{"guided_regex": "(" * 5000 + "a" + ")" * 5000}, {"guided_regex": "a" * 300_000}]
    usual = partial(smol.text, "The mill", max_tokens=20)
    *responses, text = at_once(*(partial(smol.post, TEXT, prompt="a", max_tokens=3, **each) for each in hard), usual)
    assert ({each.status_code for each in responses} <= {200, 400}, text) == (True, usual())
