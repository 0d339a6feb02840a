"""`python -m benchmarks.long_prompts PEER`: one stream with a long prompt, on the default and the int8 KV cache."""

from collections.abc import Iterator
from pathlib import Path

from transformers import AutoConfig

from benchmarks import load, report, servers
from benchmarks.fidelity import mean_kl
from benchmarks.hybrid import QWEN3_5
from benchmarks.in_process import InProcess
from benchmarks.peer import Peer
from benchmarks.racing import Row, ratio_row
from benchmarks.random_models import save_random_model
from headrace.kernels.cpu.isa import ISA

_LONG, _VERY_LONG, _NUM_NEW_TOKENS = 4000, 16000, 64
_OPTIONS = "quantize=int8", "speculate=0"
_PEER_INT8_CACHE = "--cache-type-k q8_0 --cache-type-v q8_0 --flash-attn on"


def main() -> None:
    arguments = report.race_parser(__spec__.name, __doc__, num_rounds=2).parse_args()
    peer, model_dir = Peer(arguments.peer), load.model_dir()
    gguf = peer.convert(model_dir, "Q8_0")
    rows = [*_race(model_dir, peer, gguf, arguments.rounds), _fidelity(model_dir, peer, gguf)]
    text = f"{peer.describe(arguments.rounds)}\n\n{report.table(['', 'Headrace', 'llama.cpp', 'Ratio'], rows)}\n"
    head = [f"Qwen3.5 0.8B, {_VERY_LONG:,} tokens", "Prefill, tokens a second", "Decoding", "The worker's peak MB"]
    report.publish(f"long prompts, {ISA.name}", text + report.table(head, _very_long()), arguments)


def _rates(server: servers.Server, prompt: list[int]) -> tuple[float, float]:
    """Tokens a second in prefill, and in decoding after it."""
    times = load.complete(server.port, prompt, _NUM_NEW_TOKENS).times
    return len(prompt) / times[0], (_NUM_NEW_TOKENS - 1) / (times[-1] - times[0])


def _race(model_dir: Path, peer: Peer, gguf: Path, rounds: int) -> Iterator[Row]:
    with (
        servers.headrace(model_dir, *_OPTIONS, "kv_cache_dtype=int8") as int8,
        servers.headrace(model_dir, *_OPTIONS) as default,
        servers.llama_server(peer.server_binary, gguf, 1, _LONG + 2 * _NUM_NEW_TOKENS) as theirs,
    ):
        for server in (int8, default, theirs):
            load.measure_throughput(server.port, load.make_prompts(2), 1)  # Warms the JVMs up.
        rates = [
            {own: _rates(own, prompt) for own in (int8, theirs, default)} for prompt in load.make_prompts(rounds, _LONG)
        ]
    for name, ours in (("int8 cache", int8), ("default cache", default)):
        for index, phase in enumerate((f"Prefill of {_LONG:,} tokens", "Decoding after it")):
            yield ratio_row(f"{phase}, {name}", [(own[ours][index], own[theirs][index]) for own in rates])


def _fidelity(model_dir: Path, peer: Peer, gguf: Path) -> Row:
    ours = {"ours": InProcess(model_dir, "int8", "int8").logits}
    kl = mean_kl(model_dir, peer, {"theirs": gguf}, ours, 4096, _PEER_INT8_CACHE)
    return ratio_row("Mean KL from float32, both with 8-bit caches", [(kl["ours"], kl["theirs"])], 4)


def _very_long() -> Iterator[Row]:
    qwen = save_random_model(servers.WORK_DIR / "qwen3_5", AutoConfig.for_model("qwen3_5_text", **QWEN3_5))
    for name, kind in (("Default cache", "auto"), ("int8 cache", "int8")):
        options = *_OPTIONS, f"kv_cache_dtype={kind}", f"max_model_len={_VERY_LONG + 384}"
        with servers.headrace(qwen, *options):
            pass  # A first load packs the weights, which would be the peak.
        with servers.headrace(qwen, *options) as ours:
            rates = _rates(ours, load.make_prompts(1, _VERY_LONG)[0])
            yield [name, *(f"{rate:.1f}" for rate in rates), f"{ours.peak_worker_bytes() / 1e6:,.0f}"]


if __name__ == "__main__":
    main()
