"""Placing workers on Ray."""

import socket
import subprocess
import sys

import pytest

from driving import settings_of
from harness import ROOT, Server, model_dir, saying
from headrace.worker.remote.ray_node import accept_with
from headrace.worker.remote.ray_placement import reservation
from ray_cluster import ISOLATED

CPU, GPU = {"CPU": 8.0}, {"CPU": 32.0, "GPU": 4.0}


@pytest.mark.timeout(1200)
def test_two_nodes():
    command = [*ISOLATED, "--map-root-user", sys.executable, "-m", "pytest", "tests/cluster_cases.py"]
    assert subprocess.run(command, cwd=ROOT).returncode == 0


@pytest.mark.parametrize(
    ("nodes", "options", "expected"),
    [
        ([{}, CPU], {"tensor_parallel_degree": 2}, (1, 0)),
        ([CPU], {"num_cores": 3, "tensor_parallel_degree": 2}, (6, 0)),
        ([CPU, GPU], {}, (1, 1)),
        ([CPU, GPU], {"tensor_parallel_degree": "max", "num_cores": 2}, (8, 4)),
    ],
)
def test_a_worker_reserves_one_cpu_unless_it_is_told_its_cores(nodes, options, expected):
    assert reservation(nodes, settings_of(**options)) == expected


def test_only_the_connection_with_the_secret_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        silent, wrong, right = (socket.create_connection(listener.getsockname()) for _ in range(3))
        wrong.sendall(b"guessed")
        right.sendall(b"secret!frame")
        with silent, wrong, right, accept_with(b"secret!", listener) as link:
            assert (link.recv(9), silent.recv(1), wrong.recv(1)) == (b"frame", b"", b"")


@pytest.mark.parametrize(("address", "words"), [("local", "expected HOST:PORT"), ("127.0.0.1:1", "cannot join")])
def test_a_bad_address_stops_the_start(tmp_path, address, words):
    with Server([model_dir(tmp_path, code=saying("hi")), "--ray-address", address]) as server:
        assert (server.process.wait(), words in server.log) == (1, True)
