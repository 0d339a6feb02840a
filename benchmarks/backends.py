"""`python -m benchmarks.backends [NAME...]`: each backend over HTTP, beside its library's own generation."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import gguf

from benchmarks import libraries, load, report, servers
from benchmarks.gguf_files import save_gguf
from headrace.backends.onnx.loader import exported
from headrace.planning.machine import allowed_cpus

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_EXAMPLES = Path("examples/backends")
_NUM_STREAMS = 4
_ROWS = {  # The example, and its row in docs/backends.md.
    "native": "native",
    "transformers": "transformers",
    "accelerate": "Accelerate",
    "deepspeed": "DeepSpeed",
    "llama-cpp": "llama.cpp",
    "onnxruntime": "onnxruntime",
    "xla": "xla",
}


def main() -> None:
    parser = report.parser(__spec__.name, __doc__, num_rounds=3)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(_ROWS)}; by default all")
    arguments = parser.parse_args()
    os.environ |= {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1"}
    servers.WORK_DIR.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or _ROWS:
        one, many, own = _race(name, arguments.rounds)
        share = f"{median(a / b for a, b in zip(one, own, strict=True)):.0%}" if own else ""
        cells = [f"{median(one):.1f}", f"{median(many):.1f}", share]
        print(name, cells, "rounds:", *([round(rate, 1) for rate in rates] for rates in (one, many, own)), flush=True)
        if not arguments.dry_run:
            report.rewrite_row(Path("docs/backends.md"), f"`{_ROWS[name]}`", cells)


def _race(name: str, rounds: int) -> tuple[list[float], ...]:
    """Tokens a second in each round: ours with one stream, ours with several, and the library's with one."""
    weights = _weights(name)
    options = [
        f"model_id={weights}",
        "tensor_parallel_degree=1",
        "thread_pinning=none",
        *["dtype=fp32"] * (name == "xla"),
    ]
    rates: tuple[list[float], ...] = ([], [], [])
    with servers.headrace(_EXAMPLES / name, *options) as server, _library(name, weights) as time_library:
        for _ in range(rounds + 1):  # The first round is a warm-up.
            first, *others = load.make_prompts(1 + _NUM_STREAMS)
            rates[0].append(load.measure_throughput(server.port, [first], 1, libraries.NUM_NEW_TOKENS, 0))
            rates[2].extend([libraries.NUM_NEW_TOKENS / time_library(first)] if time_library else [])
            rates[1].append(load.measure_throughput(server.port, others, _NUM_STREAMS, libraries.NUM_NEW_TOKENS, 0))
    return tuple(series[1:] for series in rates)


def _weights(name: str) -> Path:
    folder = load.model_dir(_MODEL)
    if name == "llama-cpp":
        return save_gguf(folder, servers.WORK_DIR.absolute() / "q8_0.gguf", gguf.GGMLQuantizationType.Q8_0)
    return folder


@contextmanager
def _library(name: str, weights: Path) -> Iterator[Callable[[list[int]], float] | None]:
    if name == "native":
        yield None
        return
    python = ".tools/xla/bin/python" if name == "xla" else sys.executable
    file = exported(weights, []) if name == "onnxruntime" else weights
    command = [python, "-P", libraries.__file__, name, str(file), str(allowed_cpus())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def seconds(prompt: list[int]) -> float:
            assert process.stdout
            print(json.dumps(prompt), file=process.stdin, flush=True)
            return next(float(line.split()[1]) for line in process.stdout if line.startswith("seconds "))

        yield seconds


if __name__ == "__main__":
    main()
