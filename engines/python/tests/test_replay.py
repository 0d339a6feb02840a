"""An answer's bytes depend on its request and its events alone, so another worker can resume it at any point."""

import json

import msgspec
import pytest

from driving import load, settings_of, submit_of
from headrace.dialects.call import HttpCall
from headrace.dialects.routing import dialect_of
from headrace.text.generator import Generator
from headrace.worker.protocol.frames import BodyPart, End
from headrace.worker.protocol.reply import Reply
from headrace.worker.services.formatting import unformatted
from headrace.worker.services.job import Job
from headrace.worker.services.jobs import Jobs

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
    "tgi": ("/", {"inputs": "Hi", "parameters": {**LMI, **STOPS, "decoder_input_details": False}}),
    "anthropic": ("/v1/messages", {**CHAT, **STOPS}),
    "responses": ("/v1/responses", {"input": "Hi", "max_output_tokens": 20, "top_logprobs": 1}),
    "tool call": (
        "/v1/chat/completions",
        {**CHAT, "max_tokens": 50, "truncate": 20, "tools": [{"function": {"name": "f"}}], "tool_choice": "f"},
    ),
}


@pytest.fixture(scope="module")
def runner(tiny_llama):
    return load(tiny_llama)


def answer(runner, route, body, steps=None):
    """The bytes after each step, and the steps' events. Given `steps`, those stand in for the engine's."""
    call, generator = HttpCall(route, "", {}, json.dumps(body).encode(), "tiny", "abc", 1700000000), Generator(runner)
    parsed = dialect_of(call).parse(call, settings_of())
    job = Job(dialect_of(call), parsed, generator.prepare(parsed.request, request_id=1, default_seed=5), Reply(1), 0)
    generator.start(job.transcript)
    next_step, seen, sent = generator.engine.step if steps is None else iter(steps).__next__, [], [b""]
    generator.engine.step = lambda: seen.append(next_step()) or seen[-1]
    while not job.transcript.is_finished:
        frames = [frame for _, choice in generator.step() for frame in job.advance(choice)]
        sent.append(sent[-1] + b"".join(frame.data if isinstance(frame, BodyPart) else b"" for frame in frames))
    return sent, seen


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("name", CALLS)
def test_replaying_the_events_cut_at_any_point_gives_the_same_bytes(name, stream, runner):
    route, body = CALLS[name][0], {**CALLS[name][1], "stream": stream}
    (*_, whole), steps = answer(runner, route, body)
    events = [msgspec.msgpack.decode(msgspec.msgpack.encode(e), type=type(e)) for step in steps for e in step]
    sent_after, _ = answer(runner, route, body, [[event] for event in events])
    assert (len(events) > 5, sent_after[-1]) == (True, whole)
    for cut in range(len(events)):  # A successor gets the past in one go, and must reach what was already sent.
        assert answer(runner, route, body, [events[:cut], events[cut:]])[0] == [b"", sent_after[cut], whole]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("name", CALLS)
def test_another_worker_resumes_a_job_after_any_frame(name, stream, runner):
    def frames_after(progress):
        jobs = Jobs(Generator(runner), "tiny", settings_of(), unformatted, b"mark")
        submit = submit_of({**CALLS[name][1], "stream": stream}, route=CALLS[name][0])
        frames = jobs.start([jobs.parse(msgspec.structs.replace(submit, progress=progress))])
        while not jobs.is_idle:
            frames += jobs.step()
        assert [type(frame) for frame in frames].count(End) == 1
        return [frame for frame in frames if isinstance(frame, BodyPart) and not frame.history]

    whole = frames_after(b"")
    for cut in range(len(whole) + stream):
        rest = frames_after(b"".join(part.progress for part in whole[:cut]))
        # Choices that were cut within a step may then come in another order.
        assert sorted(part.data for part in whole[:cut] + rest) == sorted(part.data for part in whole)
        assert name in ("chat", "text") or whole[cut:] == rest


def test_tokens_that_arrive_after_a_stop_string_change_nothing(runner):
    body = {"prompt": "a", "stream": True, "max_tokens": 60, "logit_bias": {"66": 100}}
    _, steps = answer(runner, "/v1/completions", body)
    body |= {"stop": "aaa"}
    (*_, whole), fewer = answer(runner, "/v1/completions", body)
    assert len(fewer) == 3
    assert answer(runner, "/v1/completions", body, [[event for step in steps for event in step]])[0][-1] == whole
