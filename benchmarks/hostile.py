"""`python -m benchmarks.hostile`: what each route's worst body costs the server, and a bystander."""

import http.client
import json
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import onnx
import psutil

from benchmarks import load, report, servers
from benchmarks.worst_bodies import CASES, Case

_SCALES = (0.1, 1)
_HUB_MODELS = {
    "generator": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "embedder": "sentence-transformers/all-MiniLM-L6-v2",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
_SMALL_BODIES = {
    "generator": {"inputs": "a", "parameters": {"max_new_tokens": 1}},
    "embedder": {"inputs": "a"},
    "reranker": {"query": "a", "texts": ["b"]},
    "tensors": {"inputs": [0.5]},
    "handler": {},
}
_HANDLER = "from djl_python import Output\n\ndef handle(inputs):\n    return Output().add('done')\n"
_COLUMNS = ["Route", "Body", "MB", "CPU seconds", "Peak MB: worker", "Frontend", "Longest pause, seconds"]


def main() -> None:
    parser = report.parser(__spec__.name, __doc__, num_rounds=1)
    parser.add_argument("--only", default="", help="Run the cases with this in their name or route.")
    arguments, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        for case in (case for case in CASES if arguments.only in case.name + case.route):
            folder, generates = _model_dir(case.model, Path(scratch)), case.model == "generator"
            with servers.headrace(folder, *["quantize=int8"] * generates, generates=generates) as server:
                _post(server.port, "/invocations", json.dumps(_SMALL_BODIES[case.model]).encode())
                figures = zip(*_measure(server, case), strict=True)
                rows.append([f"`{case.route}`", case.name, *(", ".join(pair) for pair in figures)])
            print(rows[-1], flush=True)
    report.publish("hostile", report.table(_COLUMNS, rows), arguments)


def _measure(server: servers.Server, case: Case) -> Iterator[list[str]]:
    """Memory is counted from the idle server's. The cost is taken first, since the bystander's work would add to it."""
    processes = server.worker(), psutil.Process(server.pid)
    idle = [process.memory_info().rss for process in processes]
    for body in map(case.body, _SCALES):
        for process in processes:
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Forgets the peak so far.
        before = _cpu_seconds(processes)
        if (status := _post(server.port, case.route, body)) != case.status:
            raise RuntimeError(f"{case.name} got {status}, not {case.status}.")
        seconds = _cpu_seconds(processes) - before
        peaks = [servers.peak_bytes(process) - own for process, own in zip(processes, idle, strict=True)]
        pause = _longest_pause(server.port, case, body)
        yield [f"{len(body) / 1e6:.1f}", f"{seconds:.2f}", *(f"{peak / 1e6:.0f}" for peak in peaks), f"{pause:.2f}"]


def _longest_pause(port: int, case: Case, body: bytes) -> float:
    """Between the tokens of a stream, or for other models between the answers to small requests in a row."""
    has_begun, is_over = threading.Event(), threading.Event()

    def watch() -> list[float]:
        times = []
        for _ in _bystanders_events(port, case.model):
            times.append(time.perf_counter())
            has_begun.set()
            if is_over.is_set():
                break
        return times

    with ThreadPoolExecutor(1) as aside:
        times = aside.submit(watch)
        has_begun.wait(60)
        try:
            _post(port, case.route, body)
        finally:
            is_over.set()
        return max(later - earlier for earlier, later in pairwise(times.result()))


def _bystanders_events(port: int, model: str) -> Iterator[None]:
    stream = {"prompt": "Once", "max_tokens": 1000, "ignore_eos": True, "stream": True}
    while True:
        if model != "generator":
            _post(port, "/invocations", json.dumps(_SMALL_BODIES[model]).encode())
            yield
            continue
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(stream))
            yield from (None for line in connection.getresponse() if line.startswith(b"data:"))


def _post(port: int, route: str, body: bytes) -> int:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", route, body, {"content-type": "application/json"})
        response = connection.getresponse()
        response.read()
        return response.status


def _cpu_seconds(processes: tuple[psutil.Process, ...]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def _model_dir(model: str, scratch: Path) -> Path:
    if model in _HUB_MODELS:
        return load.model_dir(_HUB_MODELS[model])
    (folder := scratch / model / "model").mkdir(parents=True, exist_ok=True)
    if model == "handler":
        (folder / "model.py").write_text(_HANDLER)
    else:
        graph = '<ir_version: 8, opset_import: ["": 13]> sum (float[n] x) => (float[1] y) { y = ReduceSum(x) }'
        onnx.save(onnx.parser.parse_model(graph), folder / "model.onnx")
    return folder


if __name__ == "__main__":
    main()
