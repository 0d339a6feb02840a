"""The Ray actor that holds a worker's share of a node, and starts its processes there."""

import os
import socket
import subprocess
import sys
import tarfile
from pathlib import Path

from headrace.storage.cache_files import download_root
from headrace.storage.cached_folder import cached_folder

_CONNECT_SECONDS = 20


class Node:
    """`receive` and `start` consume connections that earlier calls of `connect` have opened."""

    def __init__(self) -> None:
        self._links: list[socket.socket] = []
        self._processes: list[subprocess.Popen[bytes]] = []  # Each lives while this actor holds its stdin open.

    def describe(self) -> tuple[str, str]:
        """Returns this actor's Python executable and Ray node id."""
        import ray

        return sys.executable, ray.get_runtime_context().get_node_id()

    def connect(self, address: tuple[str, int], secret: bytes) -> None:
        link = socket.create_connection(address, _CONNECT_SECONDS)
        link.settimeout(None)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        link.sendall(secret)
        self._links.append(link)

    def receive(self, key: str) -> str:
        """Returns the cached folder for `key`. On a cache miss, requests the files by sending one byte."""

        def unpack(folder: Path) -> None:
            link.sendall(b"?")
            with link.makefile("rb") as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
                archive.extractall(folder, filter="data")
                stream.read()  # The padding. Closing on unread bytes would reset the connection.

        with self._links.pop() as link:
            return str(cached_folder(download_root(), key, unpack))

    def start(self, python: str, variables: dict[str, str]) -> None:
        """The first connection takes the process's output, and the second its frames."""
        environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}  # Ray sets it.
        with self._links.pop() as frames, self._links.pop() as output:
            process = subprocess.Popen(
                [python, "-uP", "-m", "headrace.worker", str(frames.fileno()), "--tethered"],
                stdin=subprocess.PIPE,
                stdout=output.fileno(),
                stderr=output.fileno(),
                pass_fds=[frames.fileno()],
                env=environment | variables,
            )
        self._processes.append(process)
