"""Each family's form of reasoning and tool calls: what its parser reads, and what its grammar allows."""

import json
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chat_templates import FAMILIES
from grammars import accepts, syntax_of, tool_grammar
from headrace.dialects.tools import MAX_TOOLS
from headrace.text.request import ToolDefinition, Tools
from headrace.text.tool_calls.forms import FORMS, detect_form
from headrace.text.tool_calls.parser import AnswerParser
from headrace.text.tool_calls.reasoning import ReasoningParser
from headrace.text.tool_calls.segments import Kind, Segments
from headrace.text.tool_calls.syntax import Reasoning

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
EDIT = {
    "type": "object",
    "properties": {
        "path": TEXT,
        "start_line": NUMBER,
        "end_line": NUMBER,
        "mode": {"enum": ["add", "cut"]},
        "is_dry": {"type": "boolean"},
        "note": {"anyOf": [TEXT, {"type": "null"}]},
        "edits": {"type": "array", "items": {"type": "object", "properties": {"old": TEXT, "new": TEXT}}},
    },
    "required": ["path"],
}
OFFERED = [ToolDefinition("edit", parameters=EDIT), ToolDefinition("edit_all")]
TOOLS = Tools(OFFERED)
STRINGS = st.lists(st.sampled_from([*"{}[]()\"'\\<>,:= \né", "007", "true", "</tool_call>"]), max_size=6).map("".join)
ARGUMENTS = st.fixed_dictionaries(
    {"path": STRINGS},
    optional={
        "end_line": st.integers(-9, 99),
        "start_line": st.integers(-9, 99),
        "mode": st.sampled_from(["add", "cut"]),
        "is_dry": st.booleans(),
        "note": st.none() | STRINGS,
        "edits": st.lists(st.fixed_dictionaries({"new": STRINGS, "old": STRINGS}), max_size=2),
    },
)
CALLS = st.lists(st.tuples(st.just("edit"), ARGUMENTS) | st.just(("edit_all", {})), min_size=1, max_size=3)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=40)
each_family = pytest.mark.parametrize("name", FAMILIES)


def split(name, text, size=1, reasoning=Reasoning.POSSIBLE, tools=TOOLS):
    syntax, segments = syntax_of(name, tools, reasoning), Segments()
    first, second = ReasoningParser(syntax, partial(segments.add, Kind.REASONING)), AnswerParser(syntax, segments)
    for start in range(0, len(text) + size, size):
        second.push(first.push(text[start : start + size], is_last=start >= len(text))[1], is_last=start >= len(text))
    return [(segment.name or segment.kind, segment.text) for segment in segments.all]


def calls_in(segments):
    return [(name, json.loads(text)) for name, text in segments if isinstance(name, str)]


def test_each_form_has_a_template_here():
    assert {id(detect_form(family.template)) for family in FAMILIES.values()} == set(map(id, FORMS))


@each_family
@seeded
@given(CALLS, st.integers(1, 9))
def test_calls_that_a_template_rendered_are_allowed_and_come_back_at_any_cut(name, calls, size):
    text = FAMILIES[name].output("Hm.", "One moment.", calls)
    segments = split(name, text, size)
    before = [(Kind.REASONING, "Hm."), *([(Kind.CONTENT, "One moment.")] if FAMILIES[name].remark else [])]
    assert segments[: -len(calls)] == before
    assert calls_in(segments) == calls
    if "</tool_call>" not in json.dumps(calls):  # That text would be encoded as GLM's special token.
        assert accepts(name, tool_grammar(name, TOOLS), text)


@each_family
@seeded
@given(CALLS)
def test_calls_that_a_form_writes_itself_come_back(name, calls):
    assert calls_in(split(name, detect_form(FAMILIES[name].template).write(calls))) == calls


@each_family
@seeded
@given(st.data(), st.integers(1, 9))
def test_the_segments_of_a_damaged_output_do_not_depend_on_the_cuts(name, data, size):
    text = FAMILIES[name].output("Hm.", "So <.", data.draw(CALLS))
    start, end = (data.draw(st.integers(0, len(text))) for _ in range(2))
    assert split(name, text[:start] + text[end:], size) == split(name, text[:start] + text[end:], 9999)


@each_family
def test_a_call_that_was_cut_short_never_looks_complete(name):
    text = FAMILIES[name].rendered([("edit", {"path": "a", "start_line": 12, "end_line": 34})])
    for end in range(text.index("path"), text.index("34" if name != "gemma4" else "12")):
        ((tool, arguments),) = split(name, text[:end])
        assert tool == "edit"
        assert not arguments.endswith("}")


@each_family
@pytest.mark.parametrize(
    "arguments",
    [{}, {"path": "a", "start_line": "one"}, {"path": "a", "mode": "paste"}, {"path": "a", "invented": 1}],
    ids=["missing", "mistyped", "unlisted", "invented"],
)
def test_under_auto_a_call_that_has_begun_must_fit_its_schema(name, arguments):
    assert not accepts(name, tool_grammar(name, TOOLS), FAMILIES[name].rendered([("edit", arguments)]))


@each_family
def test_under_auto_only_a_declared_tool_can_be_called(name):
    text = FAMILIES[name].rendered([("delete", {})])
    assert accepts(name, tool_grammar(name, TOOLS), text) == (name == "llama")  # There it is any JSON answer.
    assert not calls_in(split(name, text))


@each_family
def test_an_answer_in_words_loses_its_markers(name):
    family, words = FAMILIES[name], '{"name": "Ann"} < [b]'
    text = "Hm.".join(family.thought) + family.answer.format(words)
    assert split(name, text) == [(Kind.REASONING, "Hm."), (Kind.CONTENT, words)]
    assert accepts(name, tool_grammar(name, TOOLS), text)


@each_family
def test_with_required_the_model_may_end_after_any_call(name):
    grammar, call = tool_grammar(name, Tools(OFFERED, is_required=True)), ("edit_all", {})
    for calls in ([call], [call, call]):
        assert accepts(name, grammar, FAMILIES[name].rendered(calls))
        assert accepts(name, grammar, FAMILIES[name].rendered(calls) + "\n")
    assert not accepts(name, grammar, "No.")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>{"name":"edit","arguments":{"path":"a"}}</tool_call>'),
        ("llama", '<|python_tag|>{"type": "function", "name": "edit", "parameters": {"path": "a"}}'),
        ("mistral_list", '[TOOL_CALLS] [{"name": "edit", "arguments": {"path": "a"}, "id": "abcdefghi"}]'),
        ("mistral", '[TOOL_CALLS]edit[CALL_ID]abcdefghi[ARGS]{"path": "a"}'),
        ("harmony", ' to=functions.edit<|channel|>commentary json<|message|>{"path": "a"}'),
        ("glm", "<tool_call>edit\n<arg_key>path</arg_key>\n<arg_value>a</arg_value>\n</tool_call>"),
        ("qwen_xml", "<tool_call><function=edit><parameter=path>a</parameter></function></tool_call>"),
        ("lfm2", '<|tool_call_start|>[edit(path="\\u0061")]<|tool_call_end|>'),
    ],
)
def test_other_spellings_that_models_use(name, text):
    assert [(tool, json.loads(arguments)) for tool, arguments in split(name, text)] == [("edit", {"path": "a"})]
    assert accepts(name, tool_grammar(name, TOOLS), text)


@each_family
def test_arguments_are_streamed_before_they_are_complete(name):
    text, segments = FAMILIES[name].rendered([("edit", {"path": "abcdef"})]), Segments()
    AnswerParser(syntax_of(name, TOOLS), segments).push(text[: text.index("abc") + 3])
    assert segments.all[0].text == '{"path": "abc'


def test_reasoning_that_the_prompt_began_ends_at_its_marker():
    segments = split("hermes", "Hm.</think>Yes.", reasoning=Reasoning.BEGUN)
    assert segments == [(Kind.REASONING, "Hm."), (Kind.CONTENT, "Yes.")]


def test_a_call_within_reasoning_binds_nothing():
    assert accepts("hermes", tool_grammar("hermes", TOOLS), "<think>I could say <tool_call> here.</think>No.")


@pytest.mark.parametrize("name", ["llama", "qwen_xml", "harmony"])
def test_the_most_tools_that_a_request_may_have_are_all_enforced(name):
    tools = Tools([ToolDefinition(f"tool_{number}", parameters=EDIT) for number in range(MAX_TOOLS)])
    grammar, rendered = tool_grammar(name, tools), FAMILIES[name].rendered
    assert accepts(name, grammar, rendered([("tool_51", {"path": "a"})]))
    assert not accepts(name, grammar, rendered([("tool_511", {})]))


@pytest.mark.parametrize(
    ("name", "schema", "arguments"),
    [
        ("qwen_xml", {"properties": {"a": {"type": "array"}}}, {"a": ['x"</parameter>y\\']}),
        ("qwen_xml", {"patternProperties": {"^a": TEXT}}, {"ab": "12"}),
        ("glm", {"properties": {"a": {"allOf": [{**TEXT, "maxLength": 5}, {"maxLength": 4}]}}}, {"a": "12"}),
        ("gemma4", {"properties": {"xml:lang": TEXT, "page[size]": NUMBER}}, {"page[size]": 1, "xml:lang": "en"}),
        ("gemma4", {"additionalProperties": TEXT}, {"Full Name": "Ada"}),
        ("lfm2", {"properties": {"page[size]": TEXT}}, {"page[size]": "\x1b\U000e0001"}),
    ],
)
def test_unusual_keys_and_values_are_read_as_the_grammar_allows_them(name, schema, arguments):
    tools, text = Tools([ToolDefinition("f", parameters=schema)], True), FAMILIES[name].rendered([("f", arguments)])
    assert accepts(name, tool_grammar(name, tools), text)
    assert calls_in(split(name, text, tools=tools)) == [("f", arguments)]


def test_a_string_that_is_too_short_cannot_run_on_through_its_closer():
    tools = Tools([ToolDefinition("f", parameters={"properties": {"a": {**TEXT, "minLength": 20}}})])
    text = FAMILIES["qwen_xml"].rendered([("f", {"a": "x\n</parameter>\nmore than enough"})])
    assert not accepts("qwen_xml", tool_grammar("qwen_xml", tools), text)


def test_blank_lines_do_not_let_a_llama_call_escape_its_schema():
    grammar, rendered = tool_grammar("llama", TOOLS), FAMILIES["llama"].rendered
    assert accepts("llama", grammar, "\n\n" + rendered([("edit", {"path": "a"})]))
    assert not accepts("llama", grammar, "\n\n" + rendered([("edit", {})]))
