"""Damaged requests and frames are refused, and break nothing. test_parts.py does the same for tool call parsers."""

import contextlib
import copy
import io
import json
import random

import msgspec
import pytest

from driving import load, responses_of, settings_of, submit_of
from headrace.contracts.errors import InvalidRequestError
from headrace.dialects.body_limits import MAX_NESTING
from headrace.dialects.parsing import read_json
from headrace.text.generator import Generator
from headrace.worker.protocol import frames
from headrace.worker.services.formatting import unformatted
from headrace.worker.services.jobs import Jobs

SCHEMA = {"type": "object", "properties": {"a": {"anyOf": [{"enum": [1]}, {"items": {}}]}}, "required": ["a"]}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA, "strict": True}
SHARED = {
    "truncate": 30,
    "stop": ["b"],
    "logit_bias": {"5": 1},
    "seed": 1,
    "top_k": 3,
    "priority": 1,
    "bad_words": ["c"],
}
TOOL_CALLS = [{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}]
TURNS = [{"role": "user", "content": [{"type": "text", "text": "a"}]}, {"role": "assistant", "tool_calls": TOOL_CALLS}]
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]}
RESULT = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "r"}]}
ITEMS = [{"role": "user", "content": [{"type": "input_text", "text": "a"}]}]
ITEMS += [{"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}]
ITEMS += [{"type": "function_call_output", "call_id": "1", "output": "r"}]
GOOD = [
    (
        "/v1/completions",
        {**SHARED, "prompt": ["a", [5]], "max_tokens": 2, "n": 2, "echo": True, "logprobs": 1, "guided_json": SCHEMA},
    ),
    (
        "/v1/chat/completions",
        {
            **SHARED,
            "messages": [*TURNS, {"role": "tool", "tool_call_id": "1", "content": "r"}],
            "max_tokens": 2,
            "tools": [{"function": FUNCTION}],
            "tool_choice": {"function": {"name": "f"}},
            "stream": True,
            "chat_template_kwargs": {"a": 1},
        },
    ),
    (
        "/v1/messages",
        {
            **SHARED,
            "system": "s",
            "messages": [TURNS[0], USE, RESULT],
            "max_tokens": 2,
            "tools": [{"name": "f", "input_schema": SCHEMA}],
            "tool_choice": {"type": "any"},
            "thinking": {"type": "disabled"},
        },
    ),
    (
        "/v1/responses",
        {
            **SHARED,
            "input": ITEMS,
            "max_output_tokens": 2,
            "tools": [{"type": "function", **FUNCTION}],
            "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
            "metadata": {"a": "b"},
        },
    ),
    (
        "/",
        {
            "inputs": "a",
            "parameters": {
                **SHARED,
                "max_new_tokens": 2,
                "details": True,
                "top_n_tokens": 1,
                "grammar": {"type": "regex", "value": "a+"},
            },
        },
    ),
    (
        "/invocations",
        {
            "inputs": ["a"],
            "adapters": [""],
            "parameters": {**SHARED, "max_new_tokens": 2, "details": True, "guided_choice": ["a"]},
        },
    ),
    ("/tokenize", {"inputs": "a", "parameters": {"truncate": 1}, "add_special_tokens": True}),
]
ODD = [None, True, 0, -1, 1, 2**31, 2**63, 2**70, -(2**70), 1e308, 5e-324, float("nan"), 0.5, "", " ", "\0", "\ud800"]
ODD += ["a" * 2000, "{", "f", [], [[]], [None], [""], [2**70], {}, {"": None}, {"type": "text"}, {"a": {"$ref": "#"}}]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def damaged(body, chance):
    body = copy.deepcopy(body)
    for _ in range(chance.randint(1, 2)):
        parent, key = chance.choice(spots := list(places(body)))
        donor, donors_key = chance.choice(spots)
        parent[key] = copy.deepcopy(chance.choice(ODD) if chance.random() < 0.8 else donor[donors_key])
        if chance.random() < 0.1:
            del parent[key]
    return json.dumps(body).encode()


@pytest.mark.parametrize(("route", "body"), GOOD, ids=[route for route, _ in GOOD])
def test_a_damaged_request_is_answered_or_refused(tiny_llama, route, body, caplog):
    jobs = Jobs(Generator(load(tiny_llama, max_model_len=40)), "tiny", settings_of(), unformatted, b"mark")
    chance = random.Random(route)
    for number, data in enumerate([json.dumps(body).encode(), *(damaged(body, chance) for _ in range(1000))]):
        sent = jobs.start([jobs.parse(submit_of(data, route=route))])
        while not jobs.is_idle:
            sent += jobs.step()
        assert responses_of(sent)[1][0] in ((200, 400, 422, 424) if number else (200,)), data
        assert [record.exc_text for record in caplog.records if record.exc_info] == [], data
        assert all(map(frames.encode, sent))


def test_a_damaged_frame_is_a_frame_an_end_or_a_value_error(pytestconfig):
    samples, chance = json.loads((pytestconfig.rootpath / "tests/samples/frames.json").read_bytes()), random.Random(0)
    kinds = set()
    for _ in range(20_000):
        data = bytearray.fromhex(chance.choice([*samples.values()]))
        for _ in range(chance.randint(1, 3)):
            data[chance.randrange(len(data))] = chance.randrange(256)
        with contextlib.suppress(ValueError, msgspec.DecodeError):
            kinds.add(type(frames.read(io.BytesIO(data), frames.ToWorker | frames.FromWorker)).__name__)
    assert kinds == {*samples, "NoneType"}


def test_nesting_is_counted_outside_strings():
    assert read_json(b"[" * MAX_NESTING + json.dumps('\\"[{' * 999).encode() + b"]" * MAX_NESTING)
    with pytest.raises(InvalidRequestError, match="nested"):
        read_json(b'{"a\\\\": ' + b"[" * MAX_NESTING + b"]" * MAX_NESTING + b"}")
