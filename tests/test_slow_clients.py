"""Clients that idle, send slowly or do not read, under a small heap."""

import json
import resource
import socket
from contextlib import ExitStack, suppress

import httpx
import psutil
import pytest

from harness import TEXT, Server, model_dir, wait_until

FLOOD = """
from djl_python import Output

def handle(inputs):
    return None if inputs.is_empty() else Output().add(bytes(6 << 20))
"""


@pytest.fixture(scope="module")
def small(tiny_dir, tmp_path_factory):
    resource.setrlimit(resource.RLIMIT_NOFILE, (most := resource.getrlimit(resource.RLIMIT_NOFILE)[1], most))
    flood = model_dir(tmp_path_factory.mktemp("models") / "flood", code=FLOOD)
    with Server([tiny_dir, flood, "-o", "job_queue_size=3000"], variables={"JAVA_OPTS": "-Xmx256m"}) as server:
        yield server.ready()
        assert ("OutOfMemory" in server.log, "ERROR" in server.log) == (False, False)


def connect(server, data=b""):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
    connection.settimeout(240)
    connection.connect(("127.0.0.1", httpx.URL(server.url).port))
    with suppress(ConnectionError):
        connection.sendall(data)
    return connection


def head(route, length):
    return f"POST {route} HTTP/1.1\r\nHost: x\r\nContent-Length: {length}\r\n\r\n".encode()


def num_connections(server):
    return sum(each.status == "ESTABLISHED" for each in psutil.Process(server.process.pid).net_connections("tcp"))


def test_2000_streams_that_nobody_reads_and_1000_idle_clients_hold_up_nobody(small):
    body = json.dumps({"model": "tiny", "prompt": "a", "stream": True, "max_tokens": 30, "logprobs": 5}).encode()
    with ExitStack() as stack:
        for data in [head(TEXT, len(body)) + body] * 2000 + [b"", b"POST /v1", head(TEXT, 99) + b"{"] * 334:
            stack.enter_context(connect(small, data))
        assert small.text("a", model="tiny") == small.streamed_text("a", model="tiny")
        wait_until(lambda: small.metric("requests_total", model="tiny", status=200) == 2002)
        assert num_connections(small) > 3000


@pytest.mark.parametrize(
    "data", [head("/predictions/flood", 2) + b"{}", head(TEXT, 30 << 20) + bytes(6 << 20)], ids=["unread", "unfinished"]
)
def test_clients_that_would_fill_the_heap_give_way_to_a_normal_one(small, data):
    with ExitStack() as stack:
        for _ in range(100):
            stack.enter_context(connect(small, data))
        assert len(small.post("/predictions/flood", inputs="a").content) == 6 << 20
        assert small.post(TEXT, model="tiny", prompt="a").status_code == 200
        wait_until(lambda: num_connections(small) < 20)


def test_unfinished_heads_cannot_fill_the_heap(small):
    data = b"POST /" + b"a" * 32_000 + b" HTTP/1.1\r\nX: " + b"a" * 32_000
    with ExitStack() as stack:
        for _ in range(4000):
            stack.enter_context(connect(small, data))
        assert small.post(TEXT, model="tiny", prompt="a").status_code == 200
        wait_until(lambda: num_connections(small) < 2000)


def test_a_body_that_the_heap_could_not_copy_is_refused(small):
    assert small.http.post(TEXT, content=bytes(40 << 20)).status_code == 413
    assert small.http.post("/predictions/flood", content=bytes(30_000_000)).status_code == 200


def test_each_kind_of_slow_client_is_dropped_but_one_that_waits_for_us_is_not(tiny_dir):
    with Server([tiny_dir, "-o", "client_timeout=1", "-o", "max_connections=6"]) as server, ExitStack() as stack:
        endless = {"prompt": "a", "max_tokens": 99_000, "ignore_eos": True}
        waiting = stack.enter_context(server.ready().open_request(TEXT, **endless))
        slow = [stack.enter_context(connect(server, each)) for each in (b"", b"POST /", head(TEXT, 99) + b"{")]
        assert [each.recv(1) for each in slow] == [b""] * 3
        for _ in range(20):
            stack.enter_context(connect(server))
        assert (server.metric("running_requests"), num_connections(server) <= 6) == (1, True)
        waiting.close()
        server.wait_until_idle()
