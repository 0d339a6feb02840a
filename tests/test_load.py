"""Hang-ups, overload, slow readers and large bodies."""

from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress

import psutil
import pytest

from harness import CHAT, TEXT, user, wait_until

ENDLESS = {"model": "slot", "prompt": "a", "max_tokens": 99_000, "ignore_eos": True}


@pytest.mark.parametrize("stream", [True, False])
def test_hanging_up_cancels_a_running_request(zoo, stream):
    before = zoo.metric("generated_tokens_total", model="slot")
    with zoo.open_request(TEXT, stream=stream, **ENDLESS):
        wait_until(lambda: zoo.metric("kv_used_blocks", model="slot"))
    zoo.wait_until_idle()
    assert 0 < zoo.metric("generated_tokens_total", model="slot") - before < ENDLESS["max_tokens"] / 2
    assert zoo.json(TEXT, **ENDLESS | {"max_tokens": 1})["usage"]["completion_tokens"] == 1


def test_a_request_abandoned_in_the_queue_never_runs(zoo):
    before = zoo.metric("prompt_tokens_total", model="slot")
    with zoo.open_request(TEXT, **ENDLESS):
        wait_until(lambda: zoo.metric("running_requests", model="slot"))
        with zoo.open_request(TEXT, **ENDLESS):
            wait_until(lambda: zoo.metric("queued_requests", model="slot") == 1)
        wait_until(lambda: zoo.metric("queued_requests", model="slot") == 0)
    zoo.wait_until_idle()
    assert zoo.metric("prompt_tokens_total", model="slot") - before == 2  # The first one's start token and "a".


def test_the_surplus_is_refused_at_once_and_capacity_returns(zoo):
    def ask(number):
        return zoo.post(TEXT, stream=number % 2 == 0, **ENDLESS | {"max_tokens": 200})

    for _ in range(2):
        with ThreadPoolExecutor(9) as threads, zoo.open_request(TEXT, **ENDLESS) as holder:
            wait_until(lambda: zoo.metric("running_requests", model="slot"))
            answers = as_completed([threads.submit(ask, number) for number in range(9)])
            refused = [next(answers).result() for _ in range(7)]
            assert {(each.status_code, each.headers["retry-after"]) for each in refused} == {(429, "1")}
            lmi = zoo.post("/predictions/slot", inputs="a")
            assert (lmi.status_code, lmi.json()["type"]) == (503, "WlmCapacityException")
            assert zoo.post("/predictions/slot", messages=user("a")).status_code == 429
            holder.close()
            assert ['"finish_reason":"length"' in each.result().text for each in answers] == [True, True]
        zoo.wait_until_idle()


def test_a_client_that_stops_reading_is_dropped_and_holds_up_nobody(zoo):
    body = {"model": "tiny", "messages": user("a"), "n": 16, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    with zoo.open_request(CHAT, stream=True, **body) as stalled:
        wait_until(lambda: zoo.metric("running_requests", model="tiny"))
        assert zoo.post(TEXT, model="tiny", prompt="a").status_code == 200
        wait_until(lambda: zoo.metric("requests_total", model="tiny", status=499))
        zoo.wait_until_idle()
        num_bytes = 0
        with suppress(ConnectionResetError):
            while data := stalled.recv(1 << 20):
                num_bytes += len(data)
        assert num_bytes < 32 << 20


def test_a_long_prompt_and_a_huge_one_stop_neither_a_stream_nor_the_ping(zoo):
    body = {**ENDLESS, "model": "tiny"}
    with (
        ThreadPoolExecutor() as threads,
        zoo.openai.completions.create(stream=True, model="tiny", prompt="a", extra_body=body) as stream,
    ):
        others = [threads.submit(zoo.post, TEXT, model="tiny", prompt="ab " * size) for size in (7000, 1_700_000)]
        assert zoo.text("a", model="tiny")
        while not all(each.done() for each in others):
            assert (zoo.http.get("/ping").status_code, len(next(stream).choices)) == (200, 1)
    assert [each.result().status_code for each in others] == [200, 400]
    zoo.wait_until_idle()


def test_many_streams_take_no_threads_in_the_frontend(zoo):
    frontend = psutil.Process(zoo.process.pid)
    before = frontend.num_threads()
    with ExitStack() as stack:
        for _ in range(200):
            stack.enter_context(zoo.open_request(TEXT, stream=True, **ENDLESS | {"model": "tiny"}))
        wait_until(lambda: zoo.metric("queued_requests", model="tiny") == 200 - 32)
        assert frontend.num_threads() <= before + 2
    zoo.wait_until_idle()


@pytest.mark.parametrize("is_chunked", [True, False])
def test_a_body_past_the_limit_is_refused(smol, is_chunked):
    parts = [b" " * (1 << 20)] * 65
    response = smol.http.post(TEXT, content=iter(parts) if is_chunked else b"".join(parts))
    assert (response.status_code, response.json()["error"]["type"]) == (413, "invalid_request_error")
    assert smol.http.get("/ping").json() == {"smollm2": {"status": "Healthy"}}


def test_unknown_routes_and_methods_get_json_and_a_request_id(smol):
    response = smol.http.get("/nowhere", headers={"x-request-id": "mine"})
    assert (response.status_code, response.json()["type"], response.headers["x-request-id"]) == (
        404,
        "ResourceNotFoundException",
        "mine",
    )
    assert smol.http.get(CHAT).status_code == 405
    for route in ("/invocations?x=%zz", "/predictions/%zz"):
        with smol.open_request(route, inputs="a") as connection:
            assert connection.recv(12) == b"HTTP/1.1 400"
