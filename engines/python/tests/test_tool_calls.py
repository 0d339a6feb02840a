"""Parsing reasoning and tool calls from a model's output, in each family's format."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from driving import load, respond, settings_of, submit_of
from headrace.contracts.events import Finish, ScoredToken, TokenSampled
from headrace.dialects.anthropic.answer import AnthropicAnswer
from headrace.text.generator import Generator
from headrace.text.request import ToolDefinition, Tools
from headrace.text.tool_calls.parser import Kind, OutputParser
from headrace.text.tool_calls.syntax import (
    HERMES,
    LLAMA,
    MISTRAL,
    MISTRAL_NAMED,
    OutputSyntax,
    Reasoning,
    detect_tool_format,
)
from tiny_models import TEMPLATE

FORMATS = {"<tool_call>": HERMES, "<|python_tag|>": LLAMA, "[TOOL_CALLS]": MISTRAL, "[TOOL_CALLS][ARGS]": MISTRAL_NAMED}
TOOLS = Tools([ToolDefinition("f"), ToolDefinition("g")])
PIECES = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<think>", "</think>", '{"name": "f", "arguments": ']
NOISE = st.lists(st.sampled_from([*PIECES, *'{}[]"\\<f \n']), max_size=12).map("".join)
TOOL_CALLS = st.lists(
    st.tuples(
        st.sampled_from("fg"), st.dictionaries(NOISE, NOISE | st.dictionaries(NOISE, NOISE, max_size=1), max_size=2)
    ),
    min_size=1,
    max_size=3,
)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def split(text, tool_format=HERMES, size=1, reasoning=Reasoning.POSSIBLE):
    parser = OutputParser(OutputSyntax(reasoning, tool_format, TOOLS))
    deltas = [delta for start in range(0, len(text), size) for delta in parser.push(text[start : start + size])]
    deltas += parser.push("", is_last=True)
    assert all(
        "".join(delta.text for delta in deltas if delta.segment is segment) == segment.text
        for segment in parser.segments
    )
    return [(segment.name or segment.kind, segment.text) for segment in parser.segments]


@seeded
@given(st.sampled_from([*FORMATS.values()]), TOOL_CALLS, st.integers(1, 40))
def test_tool_calls_come_back_as_they_were_written(tool_format, calls, size):
    thought, *segments = split(f"<think>\nHm.\n</think>\n\n{tool_format.write(calls)}", tool_format, size)
    assert (thought, [(name, json.loads(text)) for name, text in segments]) == ((Kind.REASONING, "Hm."), calls)


@seeded
@given(st.sampled_from([*FORMATS.values()]), NOISE, st.integers(1, 9))
def test_the_segments_do_not_depend_on_where_the_text_is_cut(tool_format, text, size):
    assert split(text, tool_format, size) == split(text, tool_format, 1000)


@pytest.mark.parametrize(
    ("tool_format", "text", "segments"),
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
def test_the_ways_that_models_write_tool_calls(tool_format, text, segments):
    assert split(text, tool_format) == segments


@pytest.mark.parametrize("tool_format", FORMATS.values())
@pytest.mark.parametrize(
    "text", [" a < b ", '{"name": "Ann"}', "<tool_call>oops", '<tool_call>{"name": "h", "arguments": {}}']
)
def test_what_is_no_tool_call_stays_content(tool_format, text):
    assert split(text, tool_format) == [(Kind.CONTENT, text)]


def test_arguments_are_streamed_before_they_are_complete():
    deltas = OutputParser(OutputSyntax(Reasoning.UNEXPECTED, HERMES, TOOLS)).push(
        '<tool_call>{"name": "f", "arguments": {"a": "b'
    )
    assert [delta.text for delta in deltas] == ["", '{"a": "b']


def test_reasoning_that_the_prompt_began_ends_at_its_marker():
    assert split("Hm.</think>Yes.", reasoning=Reasoning.BEGUN) == [(Kind.REASONING, "Hm."), (Kind.CONTENT, "Yes.")]


def test_anthropics_client_is_not_given_a_malformed_tool_call_as_an_empty_one(tiny_llama):
    body = {"messages": [{"role": "user", "content": "?"}], "max_tokens": 99, "truncate": 50}
    body |= {"tools": [{"name": "f", "input_schema": {}}]}
    runner, settings = load(tiny_llama), settings_of()
    answer = AnthropicAnswer(submit_of(body).call("tiny"), settings)
    transcript = Generator(runner, settings).prepare(answer.request, 1, 0)
    *ids, last = runner.tokenizer.encode(
        """<tool_call>{"name": "f", "arguments": {"a": 'x'}}</s>""", add_special_tokens=False
    )
    for event in [
        *(TokenSampled(1, 0, ScoredToken(token_id)) for token_id in ids),
        TokenSampled(1, 0, ScoredToken(last), Finish.END_TOKEN),
    ]:
        transcript.choices[0].record(event)
    message = json.loads(answer.ending(transcript))
    assert (message["stop_reason"], message["content"]) == ("end_turn", [{"type": "text", "text": """{"a": 'x'}"""}])


@pytest.mark.parametrize("marker", FORMATS)
def test_a_required_tool_call_is_enforced_in_the_format_of_the_template(tiny_llama, marker):
    template = f"{{# {marker} #}}{TEMPLATE}"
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
    assert detect_tool_format(template) is FORMATS[marker]
    assert FORMATS[marker].head_for("f")[0] in "".join(entry["token"] for entry in choice["logprobs"]["content"])
    assert [json.loads(call["function"]["arguments"]) for call in choice["message"]["tool_calls"]] == [{"a": 1}]
