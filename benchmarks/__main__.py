"""`python -m benchmarks PEER`: loads Headrace and llama-server in alternating rounds."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks import load, report, servers
from benchmarks.fidelity import mean_kl
from benchmarks.in_process import InProcess
from benchmarks.peer import Peer
from benchmarks.report import STREAMS, Contest
from headrace.contracts.runner import Logits


def main() -> None:
    parser = report.race_parser("benchmarks", __doc__, num_rounds=5)
    arguments = parser.parse_args()
    peer = Peer(arguments.peer)
    servers.WORK_DIR.mkdir(parents=True, exist_ok=True)
    model_dir = load.model_dir()
    contests = [
        Contest("bf16", "none", ("BF16", "F16")),
        Contest("int8", "int8", ("Q8_0",)),
        Contest("int4", "int4", ("Q4_0",)),
    ]
    is_narrowed = "NUMBA_CPU_NAME" in os.environ
    ggufs: dict[str, Path] = {}
    engines: dict[str, Callable[[list[int]], Logits]] = {}
    for contest in contests:
        files = dict(
            zip(contest.peers, (peer.convert(model_dir, kind) for kind in contest.peer_precisions), strict=True)
        )
        engine = InProcess(model_dir, contest.quantize)
        if not is_narrowed:
            _measure_footprint(contest, model_dir)
        for num_streams in STREAMS[-1:] if is_narrowed else STREAMS:
            _race(contest, model_dir, None if is_narrowed else engine, peer, files, num_streams, arguments.rounds)
        ggufs |= files
        engines[contest.ours] = engine.logits
    text = report.race_table(contests, mean_kl(model_dir, peer, ggufs, engines), peer.describe(arguments.rounds))
    text += "" if is_narrowed else report.footprint_table(contests)
    report.publish("narrowed" if is_narrowed else "results", text, arguments)


def _measure_footprint(contest: Contest, model_dir: Path) -> None:
    with servers.headrace(model_dir, f"quantize={contest.quantize}"):
        pass  # Fills the caches.
    with servers.headrace(model_dir, f"quantize={contest.quantize}") as server:
        load.measure_throughput(server.port, load.make_prompts(max(STREAMS)), max(STREAMS))
        contest.first_token_seconds, contest.private_bytes = server.first_token_seconds, server.private_bytes()


def _race(
    contest: Contest,
    model_dir: Path,
    engine: InProcess | None,
    peer: Peer,
    files: dict[str, Path],
    streams: int,
    rounds: int,
) -> None:
    with ExitStack() as stack:
        running = {
            contest.ours: stack.enter_context(
                servers.headrace(model_dir, f"quantize={contest.quantize}", "speculate=0")
            )
        }
        for name, gguf in files.items():
            running[name] = stack.enter_context(servers.llama_server(peer.server_binary, gguf, streams))
        runners: dict[str, Callable[[list[list[int]], int], float]] = {}
        if engine:
            runners[contest.engine_alone] = engine.measure_throughput
        for name, server in running.items():
            runners[name] = partial(load.measure_throughput, server.port)
            load.complete(server.port, load.make_prompts(1)[0], 16)  # Warms the server up.
        for number in range(rounds):
            prompts = load.make_prompts(max(2, streams))
            for name in reversed(runners) if number % 2 else runners:
                rate = runners[name](prompts, streams)
                contest.rates.setdefault((name, streams), []).append(rate)
                print(f"{streams:2} streams, round {number + 1}: {name}: {rate:.1f} tokens a second", flush=True)


if __name__ == "__main__":
    main()
