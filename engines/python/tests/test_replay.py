"""An answer's bytes depend on its request and its events alone, so another worker can take it up at any point."""

import json

import msgspec
import pytest

from driving import engine_of, load, settings_of
from headrace.dialects.call import Call
from headrace.dialects.routing import dialect_of
from headrace.text.admission import admit
from headrace.text.transcript import Transcript
from headrace.worker.frames import Chunk, Head
from headrace.worker.job import Job

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 20, "logprobs": True, "top_logprobs": 2}
TEXT = {"prompt": ["🦒 a", "b"], "max_tokens": 12, "echo": True, "logprobs": 2}
LMI = {"max_new_tokens": 25, "do_sample": True, "details": True, "decoder_input_details": True, "top_n_tokens": 1}
# The bias makes stop strings, and starts of them, likely. Most other tokens of this model are parts of characters.
STOPS = {"stop": ["aab", "bbb"], "logit_bias": {"66": 5, "67": 5}}
USAGE = {"stream_options": {"include_usage": True}}
CALLS = {
    "chat": ("/v1/chat/completions", {**CHAT, **STOPS, **USAGE, "n": 3}),
    "chat as lines": ("/invocations", CHAT),
    "text": ("/v1/completions", {**TEXT, **STOPS, **USAGE, "n": 2}),
    "lmi": ("/invocations", {"inputs": "Hi", "parameters": {**LMI, **STOPS}}),
}


@pytest.fixture(scope="module")
def runner(tiny_llama):
    return load(tiny_llama)


def a_job(runner, route, body):
    call = Call(route, {}, {}, json.dumps(body).encode(), "tiny", "abc", 1700000000)
    answer = dialect_of(call).parse(call, settings_of())
    request = admit(answer.request, runner, request_id=1, default_seed=5)
    return Job(dialect_of(call), answer, Transcript(answer.request, request, runner.tokenizer))


def feed(job, events):
    frames = [frame for event in events for frame in job.advance(job.transcript.record(event))]
    return b"".join(
        msgspec.json.encode(each) if isinstance(each, Head) else each.data
        for each in frames
        if isinstance(each, Head | Chunk)
    )


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("name", CALLS)
def test_replaying_the_events_cut_at_any_point_gives_the_same_bytes(name, stream, runner):
    route, body = CALLS[name][0], {**CALLS[name][1], "stream": stream}
    live, engine, events, sent_after = a_job(runner, route, body), engine_of(runner), [], [b""]
    engine.add(live.transcript.request)
    while not engine.is_idle:
        for event in engine.step():
            sent_after.append(sent_after[-1] + feed(live, [event]))
            events.append(msgspec.msgpack.decode(msgspec.msgpack.encode(event), type=type(event)))
            if live.transcript.choices[event.choice].finish:
                engine.retire(event.request_id, event.choice)
    assert len(events) > 5
    for cut, sent in enumerate(sent_after):
        successor = a_job(runner, route, body)
        assert feed(successor, events[:cut]) == sent
        assert sent + feed(successor, events[cut:]) == sent_after[-1]
