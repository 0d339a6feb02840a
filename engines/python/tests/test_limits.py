"""No request costs far more than its size suggests. The tests count work, since they are not timed."""

import io
import itertools
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.worst_bodies import FOR_ANY_GENERATOR
from driving import load, responses_of, settings_of, submit_of
from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.turns import Cancelled, Turns, checkpoint, standing_aside
from headrace.dialects.body_limits import FOR_MEDIA, FOR_TEXT
from headrace.dialects.djl.payloads import read_payload
from headrace.dialects.parsing import read_csv_inputs, read_json
from headrace.text.generator import Generator
from headrace.worker.services.formatting import unformatted
from headrace.worker.services.jobs import Jobs


@pytest.fixture(scope="module")
def runner(tiny_llama):
    return load(tiny_llama)


@pytest.fixture
def tokenised(runner, monkeypatch):
    """The length of each text that the tokenizer is given."""
    lengths, encode = [], runner.tokenizer.encode
    monkeypatch.setattr(
        runner.tokenizer, "encode", lambda text, **how: lengths.append(len(text)) or encode(text, **how)
    )
    return lengths


def answer(runner, route, body):
    jobs = Jobs(Generator(runner), "tiny", settings_of(), unformatted)
    frames = jobs.start([jobs.parse(submit_of(body, route=route))])
    while not jobs.is_idle:
        frames += jobs.step()
    status, data = responses_of(frames)[1]
    return status, data.decode()


@pytest.mark.parametrize(
    ("member", "count", "named"),
    [
        ("[]", 1 << 19, "arrays"),
        ('"ab"', 1 << 19, "strings"),
        ("1", (1 << 21) + 2, "values"),
        ("1" * 20, 10**6, "bytes"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_json_past_a_limit_is_refused_before_it_is_parsed(member, count, named, encoding):
    unclosed = '["\u2200", ' + f"{member}," * count  # In UTF-16 that character has the byte of a quote.
    with pytest.raises(InvalidRequestError, match=f"limit of .*{named}"):
        read_json(unclosed.encode(encoding))


def test_punctuation_inside_strings_does_not_count():
    text = '[{",\\' * (1 << 19)
    assert read_json(json.dumps([text]).encode()) == [text]


def test_a_csv_and_compressed_tensors_have_limits_too():
    with pytest.raises(InvalidRequestError, match="line breaks"):
        read_csv_inputs(b"inputs\n" + b"a\n" * FOR_TEXT.num_containers, FOR_TEXT, None)
    np.savez_compressed(packed := io.BytesIO(), np.zeros(70 << 20, np.uint8))
    with pytest.raises(ValueError, match="unpack to more"):
        read_payload(packed.getvalue(), "tensor/npz", FOR_MEDIA)


@pytest.mark.parametrize(("side", "kept"), [("left", "the end."), ("right", "<s>Once wa")])
def test_truncation_tokenises_little_more_than_it_keeps(runner, tokenised, side, kept):
    prompt, fields = "Once " + "water " * 200_000 + "the end.", {"truncate_prompt_tokens": 8, "truncation_side": side}
    _, body = answer(runner, "/v1/completions", {"prompt": prompt, "max_tokens": 1, "return_token_ids": True, **fields})
    assert runner.tokenizer.pretrained.decode(json.loads(body)["choices"][0]["prompt_token_ids"]) == kept
    assert sum(tokenised) < 20_000


def test_a_text_of_too_many_tokens_is_refused_without_being_tokenised_whole(runner, tokenised):
    assert answer(runner, "/tokenize", {"inputs": "a" * 600_000})[0] == 422
    assert max(tokenised) < 10_000
    assert sum(tokenised) < 100_000


def nested(depth, leaves):
    return {"a": nested(depth - 1, leaves)} if depth else leaves


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": [{"role": "system", "content": ""}] * 10_001}, "10000"),
        ({"chat_template_kwargs": nested(200, [1] * 6000)}, "characters"),
        (
            {"messages": [{"role": "assistant", "function_call": {"name": "f", "arguments": "[]," * 99_999}}] * 15},
            "char",
        ),
        ({"guided_regex": "a" * 300_000}, "262144"),
    ],
)
def test_a_chat_past_a_limit_is_refused_even_if_it_may_be_truncated(runner, fields, named):
    body = {"messages": {"role": "user", "content": "a"}, "truncate_prompt_tokens": 8, **fields}
    status, text = answer(runner, "/v1/chat/completions", body)
    assert status == 400
    assert named in text


@pytest.mark.parametrize("case", FOR_ANY_GENERATOR, ids=lambda case: case.name)
def test_the_worst_bodies_get_their_status(runner, case):
    assert answer(runner, case.route, case.body(0.05))[0] == case.status


def test_a_newcomer_finishes_before_long_work_and_cancelled_work_stops():
    turns, has_begun, is_cancelled = Turns(), threading.Event(), threading.Event()

    def endless():
        with turns.taking(is_cancelled.is_set):
            while True:
                has_begun.set()
                checkpoint()

    with ThreadPoolExecutor(3) as threads:
        long_ones = [threads.submit(endless) for _ in range(3)]
        has_begun.wait()
        with turns.taking(lambda: False):
            checkpoint()
            before = turns.num_taken
            with standing_aside():
                while turns.num_taken < before + 10:
                    pass
        is_cancelled.set()
    assert [type(work.exception()) for work in long_ones] == [Cancelled] * 3
    assert turns.num_waiting == 0


def test_a_stream_of_short_work_does_not_starve_long_work(monkeypatch):
    """Every slice takes one tick, and there is always a newcomer that ends after its first."""
    ticks, turns, slices = itertools.count(), Turns(), []
    monkeypatch.setattr("headrace.contracts.turns.time", SimpleNamespace(perf_counter=lambda: next(ticks)))

    def work(name, num_slices):
        with turns.taking(lambda: False):
            for number in range(num_slices):
                while turns.num_waiting < 2 and len(slices) < 150:
                    time.sleep(0.001)
                slices.append(name)
                if number + 1 < num_slices:
                    checkpoint()

    def short_work():
        while len(slices) < 150:
            work("short", 1)

    with ThreadPoolExecutor(4) as threads:
        for done in [threads.submit(work, "long", 150), *(threads.submit(short_work) for _ in range(3))]:
            done.result()
    assert slices[:150].count("long") > 20
