"""`python -m benchmarks.features`: the throughput cost of a JSON schema and of LoRA adapters, on 16 streams."""

import json
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from benchmarks import load, report, servers
from headrace.checkpoints.safetensors import Checkpoint

_NUM_STREAMS, _NUM_ADAPTERS, _RANK = 16, 4, 16
_PERSON = {"name": {"type": "string"}, "age": {"type": "integer"}, "role": {"enum": ["owner", "guest"]}}
_PEOPLE = {  # Enough items that no answer ends early.
    "type": "array",
    "minItems": 20,
    "items": {"type": "object", "properties": _PERSON, "required": list(_PERSON)},
}
_CASES: dict[str, list[dict[str, Any]]] = {
    "Plain": [{}],
    "Under a JSON schema": [{"json_schema": _PEOPLE}],
    f"Over {_NUM_ADAPTERS} adapters": [{"model": f"adapter{number}"} for number in range(_NUM_ADAPTERS)],
}


def main() -> None:
    arguments, weights = report.parser(__spec__.name, __doc__, num_rounds=5).parse_args(), load.model_dir()
    model_dir = servers.WORK_DIR / "adapted"
    for number in range(_NUM_ADAPTERS):
        _write_adapter(model_dir / f"adapters/adapter{number}", weights, number)
    (model_dir / "serving.properties").write_text(f"option.model_id={weights}")
    columns = [_measure(model_dir, quantize, arguments.rounds) for quantize in ("none", "int8")]
    rows = ([name, *(_cell(rates, name) for rates in columns)] for name in _CASES)
    head = [f"Output tokens a second, {_NUM_STREAMS} streams", "bf16", "int8"]
    report.publish("features", report.table(head, rows), arguments)


def _write_adapter(folder: Path, weights: Path, seed: int) -> None:
    """Random factors for every linear layer of every block."""
    noise, tensors = np.random.default_rng(seed), {}
    for name, shape in Checkpoint(weights).shapes().items():
        if name.endswith("_proj.weight"):
            for letter, size in (("A", (_RANK, shape[1])), ("B", (shape[0], _RANK))):
                key = f"base_model.model.{name.removesuffix('.weight')}.lora_{letter}.weight"
                tensors[key] = noise.normal(0, 0.02, size).astype(np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": _RANK, "lora_alpha": _RANK}))


def _measure(model_dir: Path, quantize: str, num_rounds: int) -> dict[str, list[float]]:
    rates: dict[str, list[float]] = {name: [] for name in _CASES}
    with servers.headrace(model_dir, f"quantize={quantize}") as server:
        for extras in _CASES.values():
            load.measure_throughput(server.port, load.make_prompts(1), 1, 1, extras=extras)
        for number in range(num_rounds):
            for name in reversed(_CASES) if number % 2 else _CASES:
                prompts = load.make_prompts(_NUM_STREAMS)
                rates[name].append(load.measure_throughput(server.port, prompts, _NUM_STREAMS, extras=_CASES[name]))
    return rates


def _cell(rates: dict[str, list[float]], name: str) -> str:
    if name == "Plain":
        return f"{median(rates[name]):.1f}"
    shares = [own / plain for own, plain in zip(rates[name], rates["Plain"], strict=True)]
    return f"{median(rates[name]):.1f}: **{median(shares):.0%}** ({min(shares):.0%} to {max(shares):.0%})"


if __name__ == "__main__":
    main()
