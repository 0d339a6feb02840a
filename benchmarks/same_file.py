"""`python -m benchmarks.same_file PEER`: Headrace and llama-server on the same GGUF files."""

from collections.abc import Iterator

from transformers import AutoConfig

from benchmarks import load, report, servers
from benchmarks.fidelity import mean_kl
from benchmarks.hybrid import QWEN3_5
from benchmarks.in_process import InProcess
from benchmarks.peer import Peer
from benchmarks.racing import Row, long_prefill, race, ratio_row
from benchmarks.random_models import save_random_model

_MODEL, _TYPE = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "Q4_K_M"


def main() -> None:
    parser = report.race_parser(__spec__.name, __doc__, num_rounds=2)
    arguments = parser.parse_args()
    peer, rounds = Peer(arguments.peer), arguments.rounds
    qwen = save_random_model(servers.WORK_DIR / "qwen3_5", AutoConfig.for_model("qwen3_5_text", **QWEN3_5))
    rows = list(_real_weights(peer, rounds))
    with servers.headrace(gguf := peer.convert(qwen, _TYPE, "--no-mtp"), "speculate=0") as ours:
        rows += race("Qwen3.5 0.8B: output tokens a second", ours, peer, gguf, rounds)
    text = f"{peer.describe(rounds)}\n\n{report.table(['', 'Headrace', 'llama.cpp', 'Ratio'], rows)}"
    report.publish("same file", text, arguments)
    if not arguments.dry_run:
        draw(rows)


def draw(rows: list[Row]) -> None:
    panels = dict(zip(("1 stream", "16 streams", "Long prefill"), rows, strict=False))
    report.draw(f"SmolLM2-1.7B-Instruct, from the same {_TYPE} file", panels)


def _real_weights(peer: Peer, rounds: int) -> Iterator[Row]:
    name, gguf = "SmolLM2-1.7B", peer.convert(model_dir := load.model_dir(_MODEL), _TYPE)
    with servers.headrace(gguf, "speculate=0") as ours:
        yield from race(f"{name}: output tokens a second", ours, peer, gguf, rounds)
        yield long_prefill(name, ours, peer, gguf, rounds=1)
    kl = mean_kl(model_dir, peer, {"theirs": gguf}, {"ours": InProcess(gguf, "none").logits})
    yield ratio_row(f"{name}: mean KL from float32", [(kl["ours"], kl["theirs"])], 4)


if __name__ == "__main__":
    main()
