"""The steps that the races on random weights share."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from benchmarks import load, report, servers
from benchmarks.peer import Peer
from headrace.client.report import streams_name

Row = list[str]

_LONG_PROMPT = 4000


def race(name: str, ours: servers.Server, peer: Peer, gguf: Path, rounds: int) -> Iterator[Row]:
    """Output tokens a second, for each number of streams. The order of the servers reverses each round."""
    for streams in report.STREAMS:
        with servers.llama_server(peer.server_binary, gguf, streams) as theirs:
            pairs = []
            for number in range(rounds):
                prompts, order = load.make_prompts(streams), (theirs, ours) if number % 2 else (ours, theirs)
                rates = {server: load.measure_throughput(server.port, prompts, streams) for server in order}
                pairs.append((rates[ours], rates[theirs]))
        yield ratio_row(f"{name}, {streams_name(streams)}", pairs)


@contextmanager
def first_load(name: str, model_dir: Path, quantize: str) -> Iterator[tuple[servers.Server, Row]]:
    """A server that has started with empty caches, and the row of its peak memory."""
    with tempfile.TemporaryDirectory(dir=servers.WORK_DIR) as caches:
        os.environ["XDG_CACHE_HOME"] = str(Path(caches).absolute())
        with servers.headrace(model_dir, f"quantize={quantize}", "speculate=0") as ours:
            peak, packed = ours.peak_worker_bytes(), next(Path(caches).rglob("*.packed")).stat().st_size
            cells = [f"{peak / 1e6:,.0f} for {packed / 1e6:,.0f} packed", "", f"{peak / packed:.2f}"]
            row = [f"{name}: peak MB of a first load, which took {ours.first_token_seconds:.0f} s", *cells]
            print(*row, flush=True)
            yield ours, row


def long_prefill(name: str, ours: servers.Server, peer: Peer, gguf: Path, rounds: int) -> Row:
    with servers.llama_server(peer.server_binary, gguf, 1, _LONG_PROMPT + 96) as theirs:
        prompts = load.make_prompts(rounds, _LONG_PROMPT)
        pairs = [
            [_LONG_PROMPT / load.complete(s.port, prompt, 1).times[0] for s in (ours, theirs)] for prompt in prompts
        ]
    return ratio_row(f"{name}: prefill of {_LONG_PROMPT:,} tokens, a second", pairs)


def ratio_row(name: str, pairs: Sequence[Sequence[float]], digits: int = 1) -> Row:
    spreads = (report.spread(values, digits) for values in zip(*pairs, strict=True))
    row = [name, *spreads, f"**{median(a / b for a, b in pairs):.2f}**"]
    print(*row, flush=True)
    return row
