"""`python -m benchmarks.large PEER`: the race again, with random weights under Llama 3.2 3B's config."""

import os
import tempfile
from pathlib import Path
from statistics import median

from benchmarks import load, report, servers
from benchmarks.gpu.shapes import Shape
from benchmarks.peer import Peer
from benchmarks.random_models import save_random_model
from headrace.client.report import streams_name

_SHAPE = Shape(3072, 8192, 28, is_tied=True, seconds=(0, 0, 0), heads=(24, 8))
_PEERS = {"int8": "Q8_0", "int4": "Q4_0", "bf16": "BF16"}
_LONG_PROMPT = 4000


def main() -> None:
    parser = report.parser(__spec__.name, __doc__, num_rounds=1)
    parser.add_argument("peer", type=Path, help="the llama-server binary, inside its source folder")
    parser.add_argument("--precisions", nargs="+", choices=_PEERS, default=list(_PEERS))
    arguments = parser.parse_args()
    peer, model_dir = Peer(arguments.peer), save_random_model(servers.WORK_DIR / "3b", _SHAPE.config())
    rows = [row for name in arguments.precisions for row in _race(name, model_dir, peer, arguments.rounds)]
    report.publish("large", report.table(["", "Headrace", "llama.cpp", "Ratio"], rows), arguments)


def _race(name: str, model_dir: Path, peer: Peer, rounds: int) -> list[list[str]]:
    gguf, rows = peer.convert(model_dir, _PEERS[name]), []
    with tempfile.TemporaryDirectory(dir=servers.WORK_DIR) as caches:
        os.environ["XDG_CACHE_HOME"] = str(Path(caches).absolute())  # So that the weights are packed now.
        with servers.headrace(model_dir, f"quantize={load.PRECISIONS[name]}", "speculate=0") as ours:
            peak, packed = ours.peak_worker_bytes(), next(Path(caches).rglob("*.packed")).stat().st_size
            cells = [f"{peak / 1e6:,.0f} for {packed / 1e6:,.0f} packed", "", f"{peak / packed:.2f}"]
            rows.append([f"{name}: peak MB of a first load, which took {ours.first_token_seconds:.0f} s", *cells])
            for streams in report.STREAMS:
                with servers.llama_server(peer.server_binary, gguf, streams) as theirs:
                    batches = [load.make_prompts(streams) for _ in range(rounds)]
                    pairs = [
                        [load.measure_throughput(e.port, batch, streams) for e in (ours, theirs)] for batch in batches
                    ]
                rows.append(_row(f"{name}: output tokens a second, {streams_name(streams)}", pairs))
            if name == "int8":
                with servers.llama_server(peer.server_binary, gguf, 1, _LONG_PROMPT + 96) as theirs:
                    prompts = load.make_prompts(rounds, _LONG_PROMPT)
                    pairs = [[load.complete(e.port, prompt, 1).times[0] for e in (ours, theirs)] for prompt in prompts]
                rows.append(_row(f"{name}: seconds to the first token after {_LONG_PROMPT:,}", pairs))
    return rows


def _row(name: str, pairs: list[list[float]]) -> list[str]:
    row = [name, *map(report.spread, zip(*pairs, strict=True)), f"**{median(a / b for a, b in pairs):.2f}**"]
    print(*row, flush=True)
    return row


if __name__ == "__main__":
    main()
