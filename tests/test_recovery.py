"""Requests outlive their workers."""

import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import pytest

from harness import CHAT, TEXT, Server, at_once, model_dir, strict_json, user, wait_until, without_keep_alives
from tiny_models import ARCHITECTURES, replace_keeping_size_and_mtime, save_adapter, save_encoder_decoder, save_model

LENGTH = 1200
SAMPLED = {"seed": 1, "ignore_eos": True, "repetition_penalty": 1.1, "stop": ["aaaaaaab"]}
LONG = {**SAMPLED, "max_tokens": LENGTH, "stream": True}
PARAMETERS = {**SAMPLED, "max_new_tokens": LENGTH, "do_sample": True, "details": True}
WORDS = {"properties": {"a": {"type": "string", "minLength": LENGTH - 100, "maxLength": LENGTH}}, "required": ["a"]}
CALL = {"tools": [{"function": {"name": "f", "parameters": WORDS}}], "tool_choice": "f", "truncate": 20}
REQUESTS = [
    (TEXT, {**LONG, "prompt": "a", "echo": True, "logprobs": 2, "frequency_penalty": 0.1}),
    (TEXT, {**LONG, "prompt": "a", "stream": False, "n": 2}),
    (TEXT, {**LONG, "prompt": "a", "guided_regex": "(a[b-z]c){400}", "model": "adapted"}),
    (CHAT, {**LONG, "messages": user("a"), "n": 3, "stream_options": {"include_usage": True}}),
    (CHAT, {**LONG, "messages": user("a"), **CALL}),
    ("/v1/messages", {**LONG, "messages": user("a")}),
    ("/v1/responses", {**SAMPLED, "input": "a", "max_output_tokens": LENGTH, "stream": True}),
    ("/generate_stream", {"inputs": "a", "parameters": PARAMETERS}),
    ("/invocations", {"inputs": "a", "parameters": PARAMETERS, "stream": True}),
]
ENDLESS = {"max_tokens": 99_000, "ignore_eos": True}
DIES_OF_POISON = """
import json, os
def loads(text, *more, read=json.loads, **named):
    if isinstance(text, bytes) and b"poison" in text:
        os._exit(9)
    return read(text, *more, **named)
json.loads = loads
"""


def lines_of(response):
    """Without ids and times, and with each choice's lines together."""
    assert response.status_code == 200, response.text
    text = re.sub(r"[0-9a-f]{24,32}|\b1\d{9}\b", "", without_keep_alives(response))
    return sorted(text.split("\n"), key=lambda line: re.findall(r'"choices":\[\{"index":(\d)', line))


def disturb(server, how, num_requests, **labels):
    """When they are all under way."""
    wait_until(lambda: server.metric("running_requests") == num_requests and server.metric("kv_used_blocks", **labels))
    (worker,) = server.workers()
    worker.send_signal(how)
    return worker


@pytest.fixture(scope="module")
def server(tiny_dir, tmp_path_factory):
    adapter = save_adapter(tiny_dir, tmp_path_factory.mktemp("adapter"))
    with Server(
        [tiny_dir, "-o", f"option.lora_adapters=adapted={adapter}", "-o", "option.predict_timeout=8"]
    ) as server:
        yield server.ready()
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def undisturbed(server):
    return [lines_of(each) for each in at_once(*(partial(server.post, route, **body) for route, body in REQUESTS))]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_every_dialect_goes_on_with_the_bytes_of_an_undisturbed_run(server, undisturbed, how):
    server.wait_until_idle()
    before = server.log
    with ThreadPoolExecutor(len(REQUESTS)) as threads:
        answers = [threads.submit(server.post, route, **body) for route, body in REQUESTS]
        disturb(server, how, len(REQUESTS))
        wait_until(lambda: server.http.get("/health").status_code == 503)
        assert (server.http.get("/v2/health/ready").status_code, server.http.get("/v2/health/live").status_code) == (
            424,
            200,
        )
        assert [lines_of(each.result()) for each in answers] == undisturbed
    assert f"Requests to carry on: {len(REQUESTS)}" in server.log.removeprefix(before)
    assert server.http.get("/health").status_code == 200


@pytest.mark.parametrize("kind", ["transformers", "t5", "hybrid"])
def test_other_backends_and_kinds_of_cache_go_on_too(tiny_dir, tmp_path, kind):
    hybrid = {**ARCHITECTURES["qwen3_5_text"], "max_position_embeddings": 8000}
    length = 6000 if kind == "hybrid" else 500  # The native backend would finish a short answer before it is seen.
    arguments = {
        "transformers": lambda: [tiny_dir, "-o", "option.engine=transformers"],
        "t5": lambda: [save_encoder_decoder(tmp_path, kind)],
        "hybrid": lambda: [save_model(tmp_path, "qwen3_5_text", **hybrid)],
    }[kind]()
    with Server([*arguments, "-o", "option.dtype=fp32"]) as server, ThreadPoolExecutor() as threads:
        sampling = {"max_tokens": length, "ignore_eos": True, "temperature": 1, "seed": 1}
        ask = partial(server.ready().streamed_text, "The mill", **sampling)
        expected, _ = ask(), server.wait_until_idle()
        answer = threads.submit(ask)
        (tmp_path / "server.log").write_text("It is no part of the model.")
        disturb(server, signal.SIGKILL, 1)
        assert (answer.result(), "Requests to carry on: 1" in server.log) == (expected, True)


def test_the_request_that_is_the_cause_fails_alone(tiny_dir, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(DIES_OF_POISON)
    with Server([tiny_dir], variables={"PYTHONPATH": tmp_path}) as server, ThreadPoolExecutor() as threads:
        ask = partial(server.ready().streamed_text, "a", max_tokens=4 * LENGTH, ignore_eos=True)
        expected, _ = ask(), server.wait_until_idle()
        answer = threads.submit(ask)
        wait_until(lambda: server.metric("kv_used_blocks"))
        assert server.post(TEXT, prompt="poison").json()["error"]["message"].startswith("The worker stopped")
        assert (answer.result(), server.metric("worker_restarts_total") <= 4) == (expected, True)


def test_nothing_goes_on_under_other_weights(tiny_dir, tmp_path):
    folder = shutil.copytree(tiny_dir, tmp_path / "tiny")
    with Server([folder]) as server, ThreadPoolExecutor() as threads:
        whole = threads.submit(server.ready().post, TEXT, prompt="a", **ENDLESS)
        wait_until(lambda: server.metric("kv_used_blocks"))
        stream = server.openai.completions.create(model="m", prompt="a", stream=True, extra_body=ENDLESS)
        body = {"inputs": "a", "stream": True, "parameters": ENDLESS}
        with server.http.stream("POST", "/invocations", json=body) as lines:
            replace_keeping_size_and_mtime(folder / "model.safetensors")
            disturb(server, signal.SIGKILL, 3)
            assert strict_json(lines.read().splitlines()[-1])["code"] == 424
        with pytest.raises(openai.APIError, match="The worker stopped"):
            list(stream)
        assert "has changed" in whole.result().json()["error"]["message"]


def test_a_request_that_a_model_py_has_seen_is_not_sent_again(tiny_dir, tmp_path):
    code = f"""
from djl_python.input_parser import input_formatter

@input_formatter
def count(request, **_):
    with open({str(tmp_path / "seen")!r}, "a") as file:
        file.write("x")
    return request
"""
    folder = model_dir(tmp_path / "m", f"option.model_id={tiny_dir}", "option.max_rolling_batch_size=1", code=code)
    with Server([folder]) as server, ThreadPoolExecutor() as threads:
        begun = threads.submit(server.ready().post, TEXT, prompt="a", **ENDLESS)
        wait_until(lambda: server.metric("kv_used_blocks"))
        queued = threads.submit(server.post, TEXT, prompt="a")
        wait_until(lambda: server.metric("queued_requests"))
        disturb(server, signal.SIGKILL, 1)
        assert (begun.result().status_code, queued.result().status_code) == (503, 200)
    assert (tmp_path / "seen").read_text() == "xx"
