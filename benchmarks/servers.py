"""Starts and stops the servers under test."""

import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks import load
from headrace.planning.machine import allowed_cpus

WORK_DIR = Path("build/benchmark")
_START_SECONDS = 600
_HEADRACE = [str(Path(sys.executable).with_name("headrace")), "serve"]


@dataclass(frozen=True, slots=True)
class Server:
    port: int
    pid: int
    first_token_seconds: float  # Counted from the start of the server's command.

    def worker(self) -> psutil.Process:
        (only,) = psutil.Process(self.pid).children()
        return only

    def peak_worker_bytes(self) -> int:
        return peak_bytes(self.worker())

    def private_bytes(self) -> int:
        """Resident and swapped memory that no file backs, over the server and its children."""
        root = psutil.Process(self.pid)
        statuses = [Path(f"/proc/{proc.pid}/status").read_text() for proc in (root, *root.children(recursive=True))]
        lines = (line.split() for status in statuses for line in status.splitlines())
        return 1024 * sum(int(words[1]) for words in lines if words[0] in ("RssAnon:", "RssShmem:", "VmSwap:"))


def peak_bytes(process: psutil.Process) -> int:
    """Peak resident memory, mapped files included."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def headrace(
    model_dir: Path, *options: str, settings: Sequence[str] = (), generates: bool = True
) -> AbstractContextManager[Server]:
    flags = [word for setting in (*settings, *(f"option.{option}" for option in options)) for word in ("-o", setting)]
    return _serve([*_HEADRACE, str(model_dir), *flags], "/ping", generates)


@contextmanager
def llama_server(
    binary: Path, gguf: Path, num_streams: int, context: int | None = None, flags: Sequence[str] = ()
) -> Iterator[Server]:
    context = context or num_streams * 2 * (load.NUM_PROMPT_TOKENS + load.NUM_NEW_TOKENS)
    options = f"--offline --threads {allowed_cpus()} --parallel {num_streams} --ctx-size {context}"
    with _serve(
        [str(binary), "--model", str(gguf), *options.split(), *flags], "/health", generates=not flags
    ) as server:
        yield server


@contextmanager
def _serve(command: list[str], health_route: str, generates: bool = True) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    WORK_DIR.mkdir(parents=True, exist_ok=True)
    log = WORK_DIR / "servers.log"
    start = time.perf_counter()
    with log.open("ab") as output:
        process = subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], stdout=output, stderr=output)
    try:
        while not _answers(f"http://127.0.0.1:{port}{health_route}"):
            if process.poll() is not None or time.perf_counter() - start > _START_SECONDS:
                raise RuntimeError(f"{command[0]} did not start: see {log}")
            time.sleep(0.1)
        if generates:
            load.complete(port, [100, 101, 102], 1)
        yield Server(port, process.pid, time.perf_counter() - start)
    finally:
        process.terminate()
        process.wait()


def _answers(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(url, timeout=5):
        return True
    return False
