"""`python -m benchmarks.families PEER`: the race with random weights in the shapes of Gemma 4 and two mixtures."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from benchmarks import report, servers
from benchmarks.peer import Peer
from benchmarks.racing import Row, first_load, race
from benchmarks.random_models import save_gemma_tokenizer, save_random_model

# A mixture's vocabulary is cut by as much as its layers, so that the LM head keeps its share of a step.
_SHAPES: dict[str, dict[str, Any]] = {
    "Gemma 4 E2B": {
        "model_type": "gemma4_text",
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_hidden_layers": 35,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        "num_key_value_heads": 1,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0,
    },
    "Qwen3.5 35B-A3B": {
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 8,
        "vocab_size": 49152,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10]},
    },
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 6,
        "vocab_size": 49152,
        "num_local_experts": 32,
        "quantization_config": {"quant_method": "mxfp4"},
    },
}


def main() -> None:
    parser = report.race_parser(__spec__.name, __doc__, num_rounds=2)
    parser.add_argument("--models", nargs="+", choices=_SHAPES, default=list(_SHAPES))
    arguments = parser.parse_args()
    rows = [row for name in arguments.models for row in _race(name, Peer(arguments.peer), arguments.rounds)]
    report.publish("families", report.table(["", "Headrace", "llama.cpp", "Ratio"], rows), arguments)


def _race(name: str, peer: Peer, rounds: int) -> Iterator[Row]:
    config = AutoConfig.for_model(**_SHAPES[name])
    model_dir = save_random_model(servers.WORK_DIR / config.model_type, config)
    if config.model_type == "gemma4_text":
        save_gemma_tokenizer(model_dir, config.vocab_size)
    gguf = _convert_qwen(model_dir, peer) if name.startswith("Qwen") else peer.convert(model_dir, "Q8_0")
    with first_load(name, model_dir, "int8") as (ours, peak):
        yield peak
        yield from race(f"{name}: output tokens a second", ours, peer, gguf, rounds)


def _convert_qwen(model_dir: Path, peer: Peer) -> Path:
    """The mixture's own model type makes `transformers` pick a tokenizer class that the converter would not know."""
    stored = (file := model_dir / "config.json").read_text()
    file.write_text(stored.replace("qwen3_5_moe_text", "qwen3_5_text"))
    try:
        return peer.convert(model_dir, "Q8_0", "--no-mtp")
    finally:
        file.write_text(stored)


if __name__ == "__main__":
    main()
