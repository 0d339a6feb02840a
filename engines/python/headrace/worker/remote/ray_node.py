"""The frontend's side of a `Node`. Ray carries only the calls. Files, frames and the log have their own sockets."""

import hashlib
import logging
import os
import secrets
import socket
import sys
import tarfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from headrace.storage.stamps import stamp
from headrace.worker.logs import JSON_VARIABLE, LEVEL_VARIABLE
from headrace.worker.protocol.channel import Channel
from headrace.worker.protocol.frames import NODE_VARIABLE
from headrace.worker.remote.ray_actor import Node

log = logging.getLogger(__name__)

_FORWARDED_VARIABLES = (LEVEL_VARIABLE, JSON_VARIABLE, "HF_TOKEN")
_SKIPPED_FOLDERS = (".git", "__pycache__")
_PLACEMENT_SECONDS = 10  # A longer wait for a node is logged.
_GREETING_SECONDS = 2
_SILENCE_SECONDS = 8  # A machine that loses its power closes no connection.


class RemoteNode:
    """When this process exits, Ray kills the actor, and with it the actor's child processes."""

    def __init__(self, num_cpus: int, num_gpus: int, preferred_id: str | None) -> None:
        where = preferred_id and NodeAffinitySchedulingStrategy(preferred_id, soft=True, _spill_on_unavailable=True)
        self._actor = ray.remote(Node).options(num_cpus=num_cpus, num_gpus=num_gpus, scheduling_strategy=where).remote()
        description = self._actor.describe.remote()
        if not ray.wait([description], timeout=_PLACEMENT_SECONDS)[0]:
            log.warning("Waiting for a node with %d CPUs and %d GPUs free. See option.num_cores", num_cpus, num_gpus)
        self.python, node_id = ray.get(description)
        (node,) = (entry for entry in ray.nodes() if entry["NodeID"] == node_id)
        self.address: str = node["NodeManagerAddress"]
        self.num_cpus = int(node["Resources"]["CPU"])
        self.memory_bytes = int(node["Resources"].get("memory", 0))  # Free memory before the node had workers.

    def ship(self, path: Path) -> str:
        """Copies a file or folder to the node, unless an unchanged copy is there. Returns its path on the node."""
        files = sorted(_files_in(path))
        key = hashlib.sha256(repr([socket.gethostname(), *map(stamp, files)]).encode()).hexdigest()
        with self._link() as link:
            folder = self._actor.receive.remote(key)
            with suppress(ConnectionError):  # `ray.get` below raises the cause.
                if link.recv(1):
                    log.info("Sending %s to %s", path, self.address)
                    _send(files, path if path.is_dir() else path.parent, link)
        return str(Path(ray.get(folder), "" if path.is_dir() else path.name))

    def start(self, python: str, variables: dict[str, str]) -> Channel:
        output, frames = self._link(), self._link()
        frames.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _SILENCE_SECONDS)
        forwarded = {name: os.environ[name] for name in _FORWARDED_VARIABLES if name in os.environ}
        ray.get(self._actor.start.remote(python, forwarded | {NODE_VARIABLE: self.address} | variables))
        threading.Thread(target=_copy_lines, args=[output], daemon=True).start()
        return Channel(frames)

    def _link(self) -> socket.socket:
        """Has the node connect back. The port accepts only a peer that sends the secret, and then closes."""
        secret, host = secrets.token_bytes(32), _address_towards(self.address)
        with socket.create_server((host, 0), family=_family(host)) as listener:
            ray.get(self._actor.connect.remote(listener.getsockname()[:2], secret))
            listener.settimeout(_SILENCE_SECONDS)
            link = accept_with(secret, listener)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in [
            (socket.TCP_NODELAY, 1),
            (socket.TCP_KEEPIDLE, 1),
            (socket.TCP_KEEPINTVL, 1),
            (socket.TCP_KEEPCNT, _SILENCE_SECONDS),
        ]:
            link.setsockopt(socket.IPPROTO_TCP, option, value)
        return link


def accept_with(secret: bytes, listener: socket.socket) -> socket.socket:
    while True:
        link, _ = listener.accept()
        link.settimeout(_GREETING_SECONDS)
        with suppress(OSError):
            if secrets.compare_digest(link.recv(len(secret)), secret):
                link.settimeout(None)
                return link
        link.close()


def _address_towards(node: str) -> str:
    """Returns this machine's address on the route to `node`. No packet is sent."""
    with socket.socket(_family(node), socket.SOCK_DGRAM) as probe:
        probe.connect((node, 1))
        return str(probe.getsockname()[0])


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _files_in(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    for folder, children, names in os.walk(path, followlinks=True):
        children[:] = [child for child in children if child not in _SKIPPED_FOLDERS]
        yield from (file for name in names if (file := Path(folder, name)).is_file())


def _send(files: list[Path], root: Path, link: socket.socket) -> None:
    """The files keep their mtimes, by which a worker that replays a request knows that the weights are the same."""
    with link.makefile("wb") as stream, tarfile.open(fileobj=stream, mode="w|", dereference=True) as archive:
        for file in files:
            archive.add(file, file.relative_to(root))


def _copy_lines(link: socket.socket) -> None:
    with suppress(OSError), link, link.makefile("rb") as lines:
        for line in lines:
            sys.stderr.buffer.write(line)
