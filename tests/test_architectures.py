"""Architectures and checkpoints that have no small real model to serve, as random ones through the real server."""

from collections import Counter

import pytest
import torch

from driving import random_ids
from harness import TEXT, Server, model_dir
from headrace.kernels.cpu.isa import ISA
from tiny_models import ARCHITECTURES, QUANTIZED, reference_logits, save_model, save_pruned, save_quantized

# One for each kind of layer and cache, since each takes seconds to start. test_families.py has them all, in process.
KINDS = ("gemma4_text, with experts", "gpt_oss", "qwen3_5_moe_text", "nemotron_h", "lfm2_moe", "deepseek_v3")
MODELS = {"mistral": {"sliding_window": 45}, "qwen2": {}, "bloom": {}, **{name: ARCHITECTURES[name] for name in KINDS}}
SMALLER = ["awq", "gptq", "pruned"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """What is served, and what `transformers` is asked."""
    root = tmp_path_factory.mktemp("architectures")
    plain = {name: save_model(root / name, name, **overrides) for name, overrides in MODELS.items()}
    served = plain | {"pruned": model_dir(root / "pruned", "option.quantize=int8", "minWorkers=2")}
    plain["pruned"] = save_pruned(root / "pruned")
    for name, options in zip(SMALLER[:2], QUANTIZED.values(), strict=False):
        packed, plain[name] = save_quantized(root / f"{name}-files", **options)
        served[name] = model_dir(root / name, f"option.model_id={packed}", f"option.quantize={name}")
    return served, plain


@pytest.fixture(scope="module")
def server(folders):
    with Server([*folders[0].values(), "-o", "option.dtype=fp32"]) as server:
        yield server.ready()


@pytest.mark.parametrize("name", [*MODELS, *SMALLER])
def test_served_logprobs_are_those_of_transformers(server, folders, name):
    token_ids = random_ids(150)
    answer = server.json(TEXT, model=name, prompt=token_ids, echo=True, logprobs=0, max_tokens=1, temperature=0)
    rows = torch.tensor(reference_logits(folders[1][name], token_ids)).log_softmax(-1)
    expected = torch.tensor([*rows[range(149), token_ids[1:]].tolist(), float(rows[-1].max())])
    errors = (torch.tensor(answer["choices"][0]["logprobs"]["token_logprobs"][1:]) - expected).abs()
    assert errors.mean() < 0.06 if name in SMALLER else errors.max() < 1e-3
    assert ("native" if name != "bloom" else "transformers") in server.wait_for_log(rf"\b{name}\b.*Backend (\w+)")[1]


def test_pruned_weights_are_found_and_two_workers_map_one_copy(server):
    found = server.wait_for_log(r"pruned\b.*The weights take \d+ MiB, as int8(.*)")[1]
    assert found == ", with 8 of 8 matrices pruned" * ISA.expands_bytes
    mapped = Counter(
        each.path for worker in server.workers() for each in worker.memory_maps() if ".packed" in each.path
    )
    assert sorted(mapped.values())[-2:] == [1, 2]
