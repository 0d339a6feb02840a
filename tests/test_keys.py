"""Several named API keys keep their clients apart."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from harness import TEXT, Server, wait_until

ENDLESS = {"prompt": "a", "max_tokens": 99_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny_dir):
    options = ["-o", "option.max_rolling_batch_size=1", "-o", "job_queue_size=3", "--logger-level", "debug"]
    variables = {"SERVING_API_KEYS": " alice=secret-a==, bob : secret-b,", "SERVING_API_KEY": "secret-d"}
    with Server([tiny_dir, *options], variables=variables) as server:
        yield server.ready()
        assert "secret" not in server.log


def ask(server, key, **body):
    return server.http.post(TEXT, json=body, headers={"x-api-key": key})


def test_each_key_has_a_prefix_cache_of_its_own_and_a_name_in_the_log(server):
    answers = [ask(server, key, prompt="word " * 20) for key in ("secret-a==", "secret-b", "secret-d", "secret-a==")]
    assert [each.json()["usage"]["prompt_tokens_details"]["cached_tokens"] for each in answers] == [0, 0, 0, 96]
    for name in ("alice", "bob", "default"):
        server.wait_for_log(f"path={TEXT} key={name} status=200")
    assert ask(server, "alice", prompt="a").status_code == 401


def test_a_key_that_has_filled_the_queue_makes_room_for_another_which_goes_first(server):
    server.http.headers["authorization"] = "Bearer secret-a=="
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        running = stack.enter_context(server.open_request(TEXT, **ENDLESS))
        server.wait_until_running(1)
        for count in (1, 2, 3):
            last = stack.enter_context(server.open_request(TEXT, priority=-5, **ENDLESS))
            wait_until(lambda count=count: server.metric("queued_requests") == count)
        del server.http.headers["authorization"]
        bobs = threads.submit(ask, server, "secret-b", prompt="a")
        assert b" 429 " in last.recv(100)
        running.close()
        assert bobs.result().status_code == 200


@pytest.mark.parametrize("ending", [b"\r\r\n", b"\x00\r\n", b"\rx\r\n"])
def test_a_key_in_a_malformed_header_stays_out_of_the_log(server, ending):
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as connection:
        connection.sendall(b"GET /v1/models HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer secret-b" + ending + b"\r\n")
        connection.recv(100)
    server.http.get("/ping")
    assert "secret" not in server.log


@pytest.mark.parametrize("keys", ["secret", "a=secret,b=secret", "a=secret-1,a=secret-2", '"a=secret"', 'a="secret"'])
def test_a_bad_list_of_keys_stops_the_start_without_showing_them(keys):
    with Server([], variables={"SERVING_API_KEYS": keys}) as server:
        assert server.process.wait() == 1
        assert "api_keys" in server.log
        assert "secret" not in server.log
