"""`python -m benchmarks.large PEER`: the race again, with random weights under Llama 3.2 3B's config."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks import load, report, servers
from benchmarks.gpu.shapes import Shape
from benchmarks.peer import Peer
from benchmarks.racing import Row, first_load, long_prefill, race
from benchmarks.random_models import save_random_model

_SHAPE = Shape(3072, 8192, 28, is_tied=True, seconds=(0, 0, 0), heads=(24, 8))
_PEERS = {"int8": "Q8_0", "int4": "Q4_0", "bf16": "BF16"}


def main() -> None:
    parser = report.race_parser(__spec__.name, __doc__, num_rounds=1)
    parser.add_argument("--precisions", nargs="+", choices=_PEERS, default=list(_PEERS))
    arguments = parser.parse_args()
    peer, model_dir = Peer(arguments.peer), save_random_model(servers.WORK_DIR / "3b", _SHAPE.config())
    rows = [row for name in arguments.precisions for row in _race(name, model_dir, peer, arguments.rounds)]
    report.publish("large", report.table(["", "Headrace", "llama.cpp", "Ratio"], rows), arguments)


def _race(name: str, model_dir: Path, peer: Peer, rounds: int) -> Iterator[Row]:
    gguf = peer.convert(model_dir, _PEERS[name])
    with first_load(name, model_dir, load.PRECISIONS[name]) as (ours, peak):
        yield peak
        yield from race(f"{name}: output tokens a second", ours, peer, gguf, rounds)
        if name == "int8":
            yield long_prefill(name, ours, peer, gguf, rounds)


if __name__ == "__main__":
    main()
