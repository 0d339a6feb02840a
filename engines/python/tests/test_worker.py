"""A real worker process, with the test in the frontend's place."""

import json
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import astuple
from pathlib import Path
from unittest.mock import ANY

import pytest

from headrace.contracts.plan import Device
from headrace.contracts.stopwatch import Phases
from headrace.planning.memory import PROCESS_BYTES
from headrace.worker.protocol import frames
from headrace.worker.protocol.frames import (
    PROTOCOL_VERSION,
    AdapterChanged,
    BodyPart,
    Cancel,
    ChangeAdapter,
    End,
    Head,
    Heartbeat,
    Load,
    LoadFailed,
    Prepare,
    Ready,
    Submit,
)


class Frontend:
    def __init__(self, process, connection):
        self.process, self.connection, self.stream = process, connection, connection.makefile("rb")

    def send(self, *messages):
        self.connection.sendall(b"".join(map(frames.encode, messages)))

    def receive(self):
        while isinstance(frame := frames.read(self.stream, frames.FromWorker), Heartbeat):
            pass
        return frame

    def answer(self):
        received = [self.receive()]
        while not isinstance(received[-1], End):
            received.append(self.receive())
        return received


@contextmanager
def a_worker(first_frame):
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(f"{folder}/socket", family=socket.AF_UNIX) as server,
    ):
        process = subprocess.Popen([sys.executable, "-m", "headrace.worker", f"{folder}/socket"])
        try:
            frontend = Frontend(process, server.accept()[0])
            frontend.send(first_frame)
            yield frontend
        finally:
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def load_frame(tiny_llama):
    with a_worker(Prepare(PROTOCOL_VERSION, "tiny", str(tiny_llama), [], [], 1)) as frontend:
        return Load(PROTOCOL_VERSION, "tiny", None, frontend.receive().plan, Device(), 1, 0)


@pytest.fixture(scope="module")
def frontend(load_frame):
    with a_worker(load_frame) as frontend:
        assert frontend.receive() == Ready(
            capacity=32, max_model_len=256, repeats=True, beats=True, pid=ANY, resident_bytes=ANY, cache_bytes=ANY
        )
        yield frontend


def submit(request_id, **body):
    return Submit(request_id, "/v1/completions", "", {}, json.dumps({"ignore_eos": True, **body}).encode(), 1, "id", 2)


def test_a_stream_is_a_head_then_parts_then_an_end(frontend):
    frontend.send(submit(1, prompt="abc", max_tokens=3, stream=True))
    head, first, *parts, end = frontend.answer()
    assert (head.status, [(type(part), part.num_tokens) for part in parts]) == (200, [(BodyPart, 1)] * 3)
    assert end == End(1, 4, 0, end.phases)
    assert min(astuple(end.phases)) > 0
    assert [(bool(part.data), bool(part.progress)) for part in [first, *parts]] == [(False, True)] + [(True, True)] * 3
    assert json.loads(head.abort.removeprefix(b"data: "))["error"]["type"] == "server_error"


def test_a_refused_stream_gets_its_true_status(frontend):
    frontend.send(submit(2, prompt="", stream=True))
    head, _, end = frontend.answer()
    assert (type(head), head.status, end) == (Head, 400, End(2, 0, 0, Phases(ANY, 0, 0, 0)))


def test_a_cancel_ends_its_request_once_even_when_it_comes_with_the_submit(frontend):
    for request_id in range(10, 30):
        frontend.send(submit(request_id, prompt="a", max_tokens=250, n=100), Cancel(request_id), Cancel(request_id))
        (end,) = frontend.answer()
        assert end.request_id == request_id


def test_an_adapter_change_gets_one_answer(frontend, tmp_path):
    frontend.send(ChangeAdapter("REGISTER", "a", str(tmp_path), {}))
    assert frontend.receive() == AdapterChanged(424, ANY)
    frontend.send(ChangeAdapter("UNREGISTER", "a", str(tmp_path), {}))
    assert frontend.receive() == AdapterChanged(200, "")


def test_a_worker_with_less_memory_has_the_context_of_its_siblings_or_asks_for_more(load_frame):
    def context(granted_bytes, siblings_length):
        frame = Load(PROTOCOL_VERSION, "tiny", None, load_frame.plan, Device(), 1, 0, siblings_length, granted_bytes)
        with a_worker(frame) as worker:
            return getattr(answer := worker.receive(), "max_model_len", None) or answer.cause

    assert context(PROCESS_BYTES + 1_000_000, None) < 256
    assert context(PROCESS_BYTES + 1_000_000, 256) == "MEMORY"
    assert context(PROCESS_BYTES + 1_110_000, 200) == 200


def test_the_native_worker_does_without_pytorch(frontend):
    assert "libtorch" not in Path(f"/proc/{frontend.process.pid}/maps").read_text()


def test_a_worker_exits_when_its_socket_closes_even_while_it_loads(load_frame):
    with a_worker(load_frame) as frontend:
        frontend.connection.shutdown(socket.SHUT_WR)
        assert (frontend.receive(), frontend.process.wait(60)) == (None, 0)


def test_another_protocol_version_is_refused():
    with a_worker(Prepare(PROTOCOL_VERSION + 1, "m", "m", [], [], 1)) as frontend:
        assert frontend.receive() == LoadFailed(
            "The frontend and the worker are from different releases of Headrace.", "OTHER"
        )
