"""Reading reasoning and function calls out of an answer, in each family's form."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from driving import load, respond, settings_of, submit_of
from headrace.contracts.events import Finish, ScoredToken, TokenSampled
from headrace.dialects.anthropic.answer import AnthropicAnswer
from headrace.text.generator import Generator
from headrace.text.request import Function, Tools
from headrace.text.tool_calls.markup import HERMES, LLAMA, MISTRAL, MISTRAL_NAMED, Markup, Thinking, own_call_form
from headrace.text.tool_calls.parser import Kind, Splitter
from tiny_models import TEMPLATE

FORMS = {"<tool_call>": HERMES, "<|python_tag|>": LLAMA, "[TOOL_CALLS]": MISTRAL, "[TOOL_CALLS][ARGS]": MISTRAL_NAMED}
TOOLS = Tools([Function("f"), Function("g")])
PIECES = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<think>", "</think>", '{"name": "f", "arguments": ']
NOISE = st.lists(st.sampled_from([*PIECES, *'{}[]"\\<f \n']), max_size=12).map("".join)
CALLS = st.lists(
    st.tuples(
        st.sampled_from("fg"), st.dictionaries(NOISE, NOISE | st.dictionaries(NOISE, NOISE, max_size=1), max_size=2)
    ),
    min_size=1,
    max_size=3,
)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def split(text, form=HERMES, size=1, thinking=Thinking.POSSIBLE):
    splitter = Splitter(Markup(thinking, form, TOOLS))
    deltas = [each for start in range(0, len(text), size) for each in splitter.push(text[start : start + size])]
    deltas += splitter.push("", is_last=True)
    assert all("".join(each.text for each in deltas if each.part is part) == part.text for part in splitter.parts)
    return [(each.name or each.kind, each.text) for each in splitter.parts]


@seeded
@given(st.sampled_from([*FORMS.values()]), CALLS, st.integers(1, 40))
def test_calls_come_back_as_they_were_written(form, calls, size):
    thought, *parts = split(f"<think>\nHm.\n</think>\n\n{form.write(calls)}", form, size)
    assert (thought, [(name, json.loads(text)) for name, text in parts]) == ((Kind.REASONING, "Hm."), calls)


@seeded
@given(st.sampled_from([*FORMS.values()]), NOISE, st.integers(1, 9))
def test_the_parts_do_not_depend_on_where_the_text_is_cut(form, text, size):
    assert split(text, form, size) == split(text, form, 1000)


@pytest.mark.parametrize(
    ("form", "text", "parts"),
    [
        (
            HERMES,
            'One moment.\n<tool_call>\n{"name":"f","arguments":{"a":1}}\n</tool_call>',
            [(Kind.CONTENT, "One moment."), ("f", '{"a":1}')],
        ),
        (HERMES, '<tool_call>{"arguments": "{\\"a\\": 1}", "name": "g"}</tool_call>', [("g", '{"a": 1}')]),
        (
            MISTRAL,
            '[TOOL_CALLS][{"name": "f", "arguments": {}}] [1] says so',
            [("f", "{}"), (Kind.CONTENT, "[1] says so")],
        ),
        (LLAMA, '<|python_tag|>{"name": "f", "parameters": {}}', [("f", "{}")]),
        (MISTRAL, '[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "abcdefghi"}]', [("f", "{}")]),
        (MISTRAL_NAMED, "[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{}", [("f", "{}")]),
    ],
)
def test_the_ways_that_models_write_calls(form, text, parts):
    assert split(text, form) == parts


@pytest.mark.parametrize("form", FORMS.values())
@pytest.mark.parametrize(
    "text", [" a < b ", '{"name": "Ann"}', "<tool_call>oops", '<tool_call>{"name": "h", "arguments": {}}']
)
def test_what_is_no_call_stays_content(form, text):
    assert split(text, form) == [(Kind.CONTENT, text)]


def test_arguments_are_let_out_before_they_are_complete():
    deltas = Splitter(Markup(Thinking.UNEXPECTED, HERMES, TOOLS)).push('<tool_call>{"name": "f", "arguments": {"a": "b')
    assert [each.text for each in deltas] == ["", '{"a": "b']


def test_reasoning_that_the_prompt_began_ends_at_its_mark():
    assert split("Hm.</think>Yes.", thinking=Thinking.BEGUN) == [(Kind.REASONING, "Hm."), (Kind.CONTENT, "Yes.")]


def test_anthropics_client_is_not_given_a_malformed_call_as_an_empty_one(tiny_llama):
    body = {"messages": [{"role": "user", "content": "?"}], "max_tokens": 99, "truncate": 50}
    body |= {"tools": [{"name": "f", "input_schema": {}}]}
    runner, settings = load(tiny_llama), settings_of()
    answer = AnthropicAnswer(submit_of(body).call("tiny"), settings)
    transcript = Generator(runner, settings).prepare(answer.request, 1, 0)
    *ids, last = runner.tokenizer.encode(
        """<tool_call>{"name": "f", "arguments": {"a": 'x'}}</s>""", add_special_tokens=False
    )
    for event in [
        *(TokenSampled(1, 0, ScoredToken(each)) for each in ids),
        TokenSampled(1, 0, ScoredToken(last), Finish.END_TOKEN),
    ]:
        transcript.choices[0].record(event)
    message = json.loads(answer.ending(transcript))
    assert (message["stop_reason"], message["content"]) == ("end_turn", [{"type": "text", "text": """{"a": 'x'}"""}])


@pytest.mark.parametrize("mark", FORMS)
def test_a_required_call_is_enforced_in_the_form_of_the_template(tiny_llama, mark):
    template = f"{{# {mark} #}}{TEMPLATE}"
    runner = load(tiny_llama, chat_template=template, max_model_len=256)
    tools = [{"function": {"name": "f", "parameters": {"properties": {"a": {"const": 1}}, "required": ["a"]}}}]
    body = {
        "messages": [{"role": "user", "content": "?"}],
        "tools": tools,
        "tool_choice": "f",
        "logprobs": True,
        "truncate": 50,
    }
    (choice,) = json.loads(respond(runner, settings_of(), body)[1])["choices"]
    assert own_call_form(template) is FORMS[mark]
    assert FORMS[mark].head_for("f")[0] in "".join(each["token"] for each in choice["logprobs"]["content"])
    assert [json.loads(each["function"]["arguments"]) for each in choice["message"]["tool_calls"]] == [{"a": 1}]
