"""llama.cpp's tools."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.servers import WORK_DIR
from headrace.kernels.cpu.isa import ISA, TARGET
from headrace.planning.machine import allowed_cpus

_CONVERTER = "convert_hf_to_gguf.py"
_TOOLS = ("llama-server", "llama-perplexity", "llama-quantize")


class Peer:
    def __init__(self, server_binary: Path) -> None:
        """The binary lies somewhere inside llama.cpp's source folder, with the other tools beside it."""
        self.server_binary = server_binary.absolute()
        converters = [folder / _CONVERTER for folder in self.server_binary.parents if (folder / _CONVERTER).exists()]
        if not (converters and all(server_binary.with_name(tool).is_file() for tool in _TOOLS)):
            raise SystemExit(f"{server_binary}: expected {', '.join(_TOOLS)} side by side, under {_CONVERTER}")
        self.source = converters[0].parent
        WORK_DIR.mkdir(parents=True, exist_ok=True)

    def describe(self, rounds: int) -> str:
        """The machine and the peer's version, to stand above a table."""
        cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        machine = f"{allowed_cpus()} cores of {cpu[1] if cpu else 'a CPU'} ({TARGET[1]}, {ISA.name})"
        version = _run(self.server_binary, "--version").strip().splitlines()[0]
        return f"{machine}; llama.cpp {version}. Medians of {rounds} rounds, with their ranges."

    def convert(self, model_dir: Path, precision: str, *flags: str) -> Path:
        """`flags` are for the converter."""
        gguf = WORK_DIR / f"{'mmproj-' * ('--mmproj' in flags)}{model_dir.name}-{precision}.gguf"
        if not gguf.exists():
            partial = gguf.with_suffix(".partial")
            if precision.startswith("Q4"):
                quantizer = self.server_binary.with_name("llama-quantize")
                _run(quantizer, self.convert(model_dir, "BF16", *flags), partial, precision)
            else:
                options = "--outtype", precision.lower(), "--outfile", partial, *flags
                _run(sys.executable, self.source / _CONVERTER, model_dir, *options)
            partial.rename(gguf)
        return gguf

    def logprobs(
        self, gguf: Path, text: Path, length: int, count: int, flags: str
    ) -> tuple[list[list[int]], NDArray[np.float32]]:
        """Cuts the text into passages. Returns their ids, and the logprobs of each passage's second half.

        llama-perplexity drops logprobs more than 16 nats below a row's maximum. They are NaN here.
        """
        saved = WORK_DIR / "logits.bin"
        options = f"--offline {flags} --ctx-size {length} --chunks {count} --kl-divergence-base".split()
        _run(self.server_binary.with_name("llama-perplexity"), "--model", gguf, "--file", text, *options, saved)
        # A magic word, three sizes, the ids; then for each row a scale, an offset and 16-bit steps.
        _, vocab_size, count = np.fromfile(saved, np.int32, 3, offset=8).tolist()
        ids = np.fromfile(saved, np.int32, count * length, offset=20)
        row = np.dtype([("scale", "f4"), ("offset", "f4"), ("steps", "u2", vocab_size + vocab_size % 2)])
        rows = np.fromfile(saved, row, offset=20 + ids.nbytes)
        saved.unlink()
        values = rows["steps"][:, :vocab_size] * rows["scale"][:, None] + rows["offset"][:, None]
        return ids.reshape(count, length).tolist(), np.where(rows["steps"][:, :vocab_size] > 0, values, np.nan)


def _run(*command: object) -> str:
    result = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    output = result.stdout.decode(errors="replace")
    if result.returncode:
        raise SystemExit(f"{command[0]} failed:\n{output[-2000:]}")
    return output
