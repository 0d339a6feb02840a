"""What coding agents and editors send, beyond a plain chat."""

import json
from functools import partial

import anthropic
import openai
import pytest

from chat_templates import FAMILIES
from harness import CHAT, Server, assert_refused, at_once, model_dir, user
from reciter import save_reciter
from tiny_models import byte_tokenizer

HERMES = FAMILIES["hermes"]
PATCH = 'BEGIN\n+say "hi"\nEND'
LARK = 'start: "BEGIN" LF line+ "END"\nline: "+" /(.*)/ LF\n%import common.LF'
TOOLS = [
    {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": LARK}},
    {"type": "namespace", "name": "goals", "tools": [{"type": "function", "name": "list"}]},
    {"type": "web_search"},
]
FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|file_sep|>", "<|fim_pad|>"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("agents")
    outputs = {
        "ACT": HERMES.rendered([("patch", {"input": PATCH}), ("goals.list", {})]),
        "THINK": "<think>\nOne. Two. Three.\n</think>\n\nFour metres. Or five.",
        "RAMBLE": "la " * 600,
    }
    answers = {cue: f";assistant:{text}" for cue, text in outputs.items()} | {"<|fim_middle|>": "a + b<|fim_pad|>more"}
    save_reciter(root / "weights", HERMES.template, answers, FIM)
    lines = [
        f"option.model_id={root / 'weights'}",
        'option.model_aliases=["claude-haiku"]',
        "option.max_model_len=1024",
    ]
    tokenizer = byte_tokenizer()
    call = {"open_pattern": r"<run (?P<name>\w+)>", "close": "</run>", "repeats": True, "content": "json"}
    call["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {"thinking": {"open": "<muse>", "close": "</muse>"}, "tool_calls": call, "content": {}}
    tokenizer.response_template = {"start_anchor": "GO", "fields": fields}
    answer = {"GO": '<muse> Hm. </muse>Well.\n<run add>{"a": 1}</run>'}
    save_reciter(root / "shipped", "{{ tools }}GO", answer, ["<muse>", "</muse>"], tokenizer)
    with Server([model_dir(root / "agent", *lines), root / "shipped"]) as server:
        yield server.ready()


@pytest.fixture
def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0, timeout=60)


def test_custom_and_namespaced_tools_are_called_and_hosted_ones_passed_over(server):
    with server.openai.responses.stream(model="agent", input="ACT", tools=TOOLS) as stream:
        deltas = [event.delta for event in stream if event.type == "response.custom_tool_call_input.delta"]
        custom, function = stream.get_final_response().output
    assert (custom.type, custom.name, custom.input, deltas) == ("custom_tool_call", "patch", PATCH, [PATCH])
    assert (function.namespace, function.name, function.arguments) == ("goals", "list", "{}")


def test_a_forced_hosted_tool_is_refused(server):
    body = {"model": "agent", "input": "ACT", "tools": TOOLS, "tool_choice": {"type": "web_search"}}
    assert_refused(server.post("/v1/responses", **body), "web_search")


def test_a_response_continues_an_earlier_one_even_on_another_worker(server):
    def create(**body):
        return server.openai.responses.create(model="agent", tools=TOOLS, temperature=0, **body)

    first = create(input="ACT")
    for worker in server.workers():
        worker.kill()
    image = [{"type": "input_image", "image_url": "data:,"}]
    results = [
        {"type": "custom_tool_call_output", "call_id": first.output[0].call_id, "output": "Done."},
        {"type": "function_call_output", "call_id": first.output[1].call_id, "output": image},
    ]
    items = [*user("ACT"), *(item.to_dict() for item in first.output), {"type": "web_search_call"}, *results]
    whole = create(input=items, max_output_tokens=16)
    continued = create(input=results, previous_response_id=first.id, max_output_tokens=16)
    assert continued.usage.input_tokens == whole.usage.input_tokens
    assert continued.usage.input_tokens_details.cached_tokens > whole.usage.input_tokens - 33


def test_a_response_that_was_not_stored_cannot_be_continued(server):
    first = server.openai.responses.create(model="agent", input="THINK", store=False)
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        server.openai.responses.create(model="agent", input="More.", previous_response_id=first.id)


@pytest.mark.parametrize("stop", [".", ["\n", ". "]])
def test_a_stop_string_does_not_fire_inside_reasoning(server, stop):
    message = server.json(CHAT, model="agent", messages=user("THINK"), stop=stop)["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("One. Two. Three.", "Four metres")


@pytest.mark.parametrize("constraint", [{}, {"guided_choice": ["Yes"]}])
def test_a_thinking_budget_ends_the_reasoning(server, claude, constraint):
    thinking = {"type": "enabled", "budget_tokens": 6}
    body = {"model": "agent", "messages": user("THINK"), "max_tokens": 99}
    thought, answer = claude.messages.create(**body, thinking=thinking, extra_body=constraint).content
    assert (thought.thinking, answer.type) == ("One.", "text")
    assert server.json(CHAT, **body, thinking_token_budget=6)["choices"][0]["message"]["reasoning"] == "One."


def test_a_billing_header_does_not_defeat_the_prefix_cache(claude):
    def usage(nonce):
        system = [f"x-anthropic-billing-header: cc_version=2; cch={nonce};", "Be brief. " * 30]
        blocks = [{"type": "text", "text": text} for text in system]
        message = claude.messages.create(model="claude-haiku", system=blocks, messages=user("THINK"), max_tokens=0)
        assert message.stop_reason == "max_tokens"
        return message.usage

    assert usage("1a2b3").output_tokens == 0
    assert usage("4c5d6").input_tokens <= 32


def test_too_many_max_tokens_run_to_the_end_of_the_context(claude):
    message = claude.messages.create(model="agent", messages=user("RAMBLE"), max_tokens=32000)
    assert message.stop_reason == "model_context_window_exceeded"
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens + message.usage.output_tokens == 1024


def test_a_checkpoints_response_template_parses_a_form_that_is_not_built_in(server):
    tools = [{"type": "function", "function": {"name": "add"}}]
    message = server.json(CHAT, model="shipped", messages=user("a"), tools=tools)["choices"][0]["message"]
    (call,) = message["tool_calls"]
    assert (message["reasoning"], message["content"]) == ("Hm.", "Well.")
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("add", {"a": 1})


def test_a_suffix_fills_in_the_middle_and_stays_text(server):
    answer = server.openai.completions.create(model="agent", prompt="x = ", suffix="<|fim_prefix|>", max_tokens=30)
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == ("a + b", "stop")
    assert answer.usage.prompt_tokens == 1 + 3 + len("x = <|fim_prefix|>")
    assert_refused(server.post("/v1/completions", model="shipped", prompt="a", suffix="b"), "suffix")


def test_infill_keeps_the_last_files_that_fit(server):
    body = {"model": "agent", "input_prefix": "x", "prompt": " = ", "input_suffix": "\n", "n_predict": 64}
    files = [{"filename": "old", "text": "o" * 900}, {"filename": "new", "text": "n" * 100}]
    answer = server.json("/infill", **body, input_extra=files)
    assert (answer["content"], answer["stop_type"]) == ("a + b", "eos")
    assert 100 < answer["tokens_evaluated"] < 150
    events = [json.loads(line[6:]) for line in server.post("/infill", **body, stream=True).text.split("\n\n") if line]
    assert ("".join(event["content"] for event in events), events[-1]["stop"]) == ("a + b", True)


def test_large_requests_with_tools_are_parsed_side_by_side(server):
    keys = {f"key{number}": {"type": "string", "description": "A key."} for number in range(1500)}
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"properties": keys}}}]
    post = partial(server.post, CHAT, model="agent", messages=user("a"), tools=tools, truncate=50, max_tokens=1)
    assert [response.status_code for response in at_once(*[post] * 8)] == [200] * 8
