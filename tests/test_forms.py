"""Each family's form of tool calls, through the server, with a model that recites what its template renders."""

import json
from contextlib import suppress

import anthropic
import psutil
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from chat_templates import FAMILIES
from harness import Server, user
from reciter import save_reciter

PROPERTIES = {"code": {"type": "string"}, "count": {"type": "integer"}, "tags": {"type": "array"}}
FUNCTION = {"name": "note", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALLS = [("note", {"code": "007", "count": 7, "tags": ["é", {"a": None}]}), ("note", {"count": -1})]
LONG_CALLS = [("note", {"code": 'say "hi"\n' * 150})]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(["-s", tmp_path_factory.mktemp("empty")]) as server:
        yield server.ready()


@pytest.fixture(scope="module", params=FAMILIES)
def name(request, server, tmp_path_factory):
    """The user's message is the cue, and the answer follows the template's `;assistant:`."""
    family = FAMILIES[request.param]
    outputs = {"SHORT": family.output("Hm.", "Well.", CALLS), "LONG": family.rendered(LONG_CALLS)}
    outputs["WORDS"] = "Hm.".join(family.thought) + family.answer.format("Four metres.")
    answers = {cue: f";assistant:{text}" for cue, text in outputs.items()}
    folder = save_reciter(tmp_path_factory.mktemp("form"), family.template, answers, family.special.split())
    assert server.http.post("/models", params={"url": str(folder), "model_name": request.param}).status_code == 200
    yield request.param
    server.http.delete(f"/models/{request.param}")


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]


def test_a_chat_completion_has_the_calls_and_the_reasoning(server, name):
    (choice,) = server.openai.chat.completions.create(model=name, messages=user("SHORT"), tools=TOOLS).choices
    assert (choice.finish_reason, choice.message.reasoning, calls_of(choice.message)) == ("tool_calls", "Hm.", CALLS)
    assert choice.message.content == ("Well." if FAMILIES[name].remark else None)


def test_without_tools_the_reasoning_is_kept_apart_from_the_answer(server, name):
    message = server.openai.chat.completions.create(model=name, messages=user("WORDS")).choices[0].message
    assert (message.reasoning, message.content) == ("Hm.", "Four metres.")


def test_anthropics_stream_has_them(server, name):
    client = anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0)
    tools = [{"name": "note", "input_schema": FUNCTION["parameters"]}]
    with client.messages.stream(model=name, messages=user("SHORT"), max_tokens=999, tools=tools) as stream:
        blocks = stream.get_final_message().content
    assert (blocks[0].thinking, [(block.name, block.input) for block in blocks[-2:]]) == ("Hm.", CALLS)


def test_a_stream_of_responses_has_them(server, name):
    with server.openai.responses.stream(model=name, input="SHORT", tools=[{"type": "function", **FUNCTION}]) as stream:
        items = stream.get_final_response().output
    assert (items[0].content[0].text, [(item.name, json.loads(item.arguments)) for item in items[-2:]]) == (
        "Hm.",
        CALLS,
    )


def test_a_call_outlives_its_worker(server, name):
    state, workers = ChatCompletionStreamState(), server.workers()
    for chunk in server.openai.chat.completions.create(model=name, messages=user("LONG"), tools=TOOLS, stream=True):
        state.handle_chunk(chunk)
        while workers and chunk.choices[0].delta.tool_calls:
            with suppress(psutil.NoSuchProcess):
                workers.pop().kill()
    assert calls_of(state.current_completion_snapshot.choices[0].message) == LONG_CALLS
