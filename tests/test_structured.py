"""Schemas, patterns, grammars and function calls."""

import json
import re
from functools import partial

import anthropic
import jsonschema
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from harness import CHAT, TEXT, Server, assert_refused, at_once, user
from headrace.text.tool_calls.forms.hermes import HERMES
from reciter import save_reciter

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


def test_a_named_tool_call_has_an_id_and_its_arguments_as_a_string(smol):
    named = {"type": "function", "function": {"name": "book_table"}}
    choice = both_ways(smol, messages=user("Hello."), tools=[WEATHER, BOOK], tool_choice=named)
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "book_table")
    assert call.id.startswith("call_")
    jsonschema.validate(json.loads(call.function.arguments), GUESTS)


def test_a_required_tool_call_is_of_an_offered_tool_at_any_temperature(smol):
    body = {"tools": [WEATHER, BOOK], "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 150}
    choices = smol.json(CHAT, messages=user("Hello."), n=8, temperature=2, seed=1, **body)["choices"]
    calls = [call for each in choices for call in each["message"]["tool_calls"]]
    assert len({each["id"] for each in calls}) == len(calls) == 8
    for call in (each["function"] for each in calls):
        jsonschema.validate(json.loads(call["arguments"]), {"book_table": GUESTS, "get_weather": CITY}[call["name"]])


def test_tools_are_described_where_the_template_has_no_place_for_them(smol):
    def prompt(**body):
        return smol.json("/chat_tokenize", messages=user("Hello."), **body)["templated_text"]

    assert all(word in prompt(tools=[BOOK]) for word in ("book_table", "Books a table.", "guests", "<tool_call>"))
    assert prompt(tools=[BOOK], tool_choice="none") == prompt()
    assert_refused(
        smol.post(CHAT, messages=user("a"), tools=[BOOK], tool_choice={"function": {"name": "x"}}), "tool_choice"
    )


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    """Answers a user with a thought, a remark and two calls, and a function's result with words."""
    calls = HERMES.write([("get_weather", {"city": "Paris"}), ("book_table", {"guests": 4})])
    answers = {"user:": f"<think>\nHm.\n</think>\n\nOne moment.\n{calls}", "tool:": "It is warm."}
    template = "{# <tool_call> </think> #}{{ 'tool' if '31 degrees' in messages[-1].content else 'user' }}:"
    with Server([save_reciter(tmp_path_factory.mktemp("reciter"), template, answers)]) as server:
        yield server.ready()


@pytest.mark.parametrize("is_strict", [False, True])
def test_a_model_reasons_and_then_chooses_a_tool_call(reciter, is_strict):
    tools = [{**each, "function": {**each["function"], "strict": is_strict}} for each in (WEATHER, BOOK)]
    choice = both_ways(reciter, messages=user("Well?"), tools=tools)
    message = choice.message
    calls = [(each.function.name, json.loads(each.function.arguments)) for each in message.tool_calls]
    assert calls == [("get_weather", {"city": "Paris"}), ("book_table", {"guests": 4})]
    assert (choice.finish_reason, message.reasoning, message.content) == ("tool_calls", "Hm.", "One moment.")
    one = both_ways(reciter, messages=user("Well?"), tools=tools, parallel_tool_calls=False)
    assert [each.function.name for each in one.message.tool_calls] == ["get_weather"]
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "31 degrees"}
    last = both_ways(reciter, messages=[*user("Well?"), message, result], tools=tools)
    assert (last.finish_reason, last.message.content) == ("stop", "It is warm.")


def test_a_schema_begins_after_the_reasoning(reciter):
    message = both_ways(reciter, messages=user("Well?"), **with_schema(FLAG)).message
    assert (message.reasoning, [*json.loads(message.content)]) == ("Hm.", ["ok"])


def test_reasoning_and_tool_calls_are_blocks_for_anthropic_and_items_for_responses(reciter):
    functions = [each["function"] for each in (WEATHER, BOOK)]
    client = anthropic.Anthropic(base_url=reciter.url, api_key="unused", max_retries=0)
    tools = [{"name": each["name"], "input_schema": each["parameters"]} for each in functions]
    body = {"model": "any", "extra_body": {"temperature": 0}}
    with client.messages.stream(**body, messages=user("Well?"), max_tokens=200, tools=tools) as stream:
        blocks = stream.get_final_message().content
    assert [each.type for each in blocks] == ["thinking", "text", "tool_use", "tool_use"]
    assert (blocks[0].thinking, blocks[3].input) == ("Hm.", {"guests": 4})
    tools = [{"type": "function", **each} for each in functions]
    with reciter.openai.responses.stream(**body, input="Well?", tools=tools) as stream:
        items = stream.get_final_response().output
    assert [each.type for each in items] == ["reasoning", "message", "function_call", "function_call"]
    assert (items[0].content[0].text, json.loads(items[3].arguments)) == ("Hm.", {"guests": 4})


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
        {"oneOf": [{"type": "string"}, {"maxLength": 2}]},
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
        ({"guided_grammar": '\ufeff?start: "yes" | "no"'}, "yes|no"),
        ({"guided_choice": [f"item {n}" for n in range(3000)]}, r"item \d+"),
        ({"guided_choice": ["", "a"]}, "a?"),
        (
            {"guided_json": {"type": "object", "required": ["b"], "anyOf": [{"properties": {"a": False}}]}},
            r'(?s)\{.*"b".*',
        ),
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


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"guided_regex": "(?=a)b"}, "look-around"),
        ({"guided_grammar": "start: absent"}, "absent"),
        ({"guided_grammar": "\n".join(f'r{n} ::= "a"' for n in range(1001))}, "1000 rules"),
        ({"guided_grammar": "start: s\ns: s s | /[a-zA-Z ,.]/", "logit_bias": {"2": -100}}, "too long to check"),
    ],
)
def test_a_refusal_gives_the_cause_and_no_place_in_our_own_grammar(smol, body, cause):
    response = smol.post(TEXT, prompt="Once upon a time", max_tokens=2000, temperature=0, **body)
    assert_refused(response, cause)
    assert not re.search(r"\d\(\d|part0", response.text)


def test_marks_are_plain_text_unless_they_are_expected(smol):
    assert both_ways(smol, messages=user("a"), extra_body={"guided_choice": ["<think>a"]}).message.content == "<think>a"
    cut = both_ways(smol, messages=user("a"), tools=[BOOK], tool_choice="required", max_tokens=5)
    assert (cut.finish_reason, cut.message.content) == ("length", "")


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


def test_a_single_call_that_is_cut_short_says_so_and_no_stop_string_cuts_it(smol):
    body = {"messages": user("Weather in Paris?"), "tools": [WEATHER], "tool_choice": "get_weather"}
    whole = both_ways(smol, **body, stop=["city"])
    assert (whole.finish_reason, [*json.loads(whole.message.tool_calls[0].function.arguments)]) == (
        "tool_calls",
        ["city"],
    )
    num_tokens = smol.json(CHAT, **body, temperature=0)["usage"]["completion_tokens"]
    assert both_ways(smol, **body, max_tokens=num_tokens - 5).finish_reason == "length"
