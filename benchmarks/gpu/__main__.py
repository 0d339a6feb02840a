"""`python -m benchmarks.gpu`: prints a table. Each contender has a process and a time limit of its own."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

import torch

from benchmarks.gpu.shapes import CONTENDERS, SHAPES, STREAMS

_ROOT = Path(__file__).parents[2]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["8B", "1B"])
    parser.add_argument("--streams", nargs="+", type=int, default=STREAMS)
    arguments = parser.parse_args()
    if not torch.cuda.is_available() and arguments.shapes != ["tiny"]:
        parser.error("there is no GPU; --shapes tiny tries the benchmark itself on a CPU")
    bandwidth = _bytes_a_second()
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "The CPU, interpreted,"
    print(f"{card} reads {bandwidth / 1e9:.0f} GB/s.\n")
    print(f"| Shape | Streams | {' | '.join(CONTENDERS.values())} | To the best of those | Of the bandwidth limit |")
    print("|---" * (4 + len(CONTENDERS)) + "|", flush=True)
    deadline = time.monotonic()
    for name in arguments.shapes:
        results = []
        for contender, seconds in zip(CONTENDERS, SHAPES[name].seconds, strict=True):
            deadline += seconds  # Plus any time that earlier contenders left unused.
            results.append(_measure(name, contender, arguments.streams, deadline - time.monotonic()))
        for count in sorted(arguments.streams):
            ours, *others = rates = [result.get(count, 0) for result in results]
            cells = [f"{rate:.1f}" if rate else "no result" for rate in rates]
            cells.append(f"{ours / max(others):.2f}" if all(rates) else "")
            cells.append(f"{ours * SHAPES[name].num_step_bytes / bandwidth:.0%}" if ours and count == 1 else "")
            print(f"| {name} | {count} | {' | '.join(cells)} |", flush=True)


def _measure(shape: str, contender: str, streams: Sequence[int], seconds: float) -> dict[int, float]:
    """The rates that the contender has reported by the time it ends, fails or runs out of time."""
    variables = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    variables |= {"PYTHONPATH": f"{_ROOT}{os.pathsep}{_ROOT / 'engines/python'}"}
    variables |= {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}
    command = [sys.executable, "-m", "benchmarks.gpu.contenders", shape, contender, *map(str, streams)]
    with TemporaryFile("w+") as output:
        with suppress(subprocess.TimeoutExpired):
            subprocess.run(command, env=os.environ | variables, stdout=output, timeout=seconds, check=False)
        output.seek(0)
        lines = [json.loads(line) for line in output if line.startswith('{"streams"')]
    return {line["streams"]: line["rate"] for line in lines}


def _bytes_a_second() -> float:
    """The best of ten sums over a buffer that no cache can hold."""
    values = torch.ones(1 << 30, device="cuda") if torch.cuda.is_available() else torch.ones(1 << 24)
    seconds = []
    for _ in range(10):
        begun = time.perf_counter()
        values.sum().item()
        seconds.append(time.perf_counter() - begun)
    num_bytes = values.nbytes
    del values
    torch.cuda.empty_cache()
    return num_bytes / min(seconds)


if __name__ == "__main__":
    main()
