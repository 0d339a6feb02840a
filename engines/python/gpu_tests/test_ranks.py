import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from gpu_driving import load, logits_of, random_ids
from headrace.layers.rank import Rank
from published_models import save_mxfp4
from quick_interpreter import quicken_interpreter
from tiny_models import ARCHITECTURES, reference_logits, save_model, save_quantized

IDS, CHUNKS = random_ids(12), [11, 1]
SHARDED = [
    "qwen3_next",
    "gemma4_text",
    "gemma4_text, with experts",
    "lfm2_moe",
    "granitemoehybrid",
    "nemotron_h",
    "glm4_moe_lite",
]


@pytest.mark.parametrize(("num_kv", "group"), [(1, 4), (2, 3), (3, 3), (8, 4)])
def test_the_shards_cover_a_model_once_and_each_query_has_its_key(num_kv, group):
    for count in range(1, num_kv * group + 1):
        ranks = [Rank(number, count) for number in range(count)]
        heads = [rank.heads(num_kv * group, num_kv) for rank in ranks]
        shares = {num_kv * group: [queries for queries, _ in heads], 261: [rank.share(261) for rank in ranks]}
        for size, parts in shares.items():
            assert all(parts)
            assert [*itertools.chain(*parts)] == [*range(size)]
        for queries, keys in heads:
            assert {head // group for head in queries} == set(keys)


def run_rank(rank, count, parent, has_gpus):
    device = torch.device(f"cuda:{rank}" if has_gpus else "cpu")
    if has_gpus:
        torch.cuda.set_device(rank)
    else:
        quicken_interpreter()
    meeting = f"file://{parent}/meeting"
    torch.distributed.init_process_group("nccl" if has_gpus else "gloo", meeting, rank=rank, world_size=count)
    for folder in Path(parent, "models").read_text().splitlines():
        torch.save(logits_of(load(Path(folder), device, num_ranks=count), IDS, CHUNKS), f"{folder}/{rank}.pt")


def models_for(count, parent):
    """Each with its twin in floats. Three ranks outnumber the KV heads. Two cut through every kind of layer."""
    if count == 3:
        return {(llama := save_model(parent, attention_bias=True, mlp_bias=True, tie_word_embeddings=True)): llama}
    experts = ARCHITECTURES["qwen3_moe"] | {"moe_intermediate_size": 96}
    quantized = dict([save_quantized(parent / "awq", "awq", "qwen3_moe", 48, **experts), save_mxfp4(parent / "mxfp4")])
    floats = [save_model(parent / name, name, **ARCHITECTURES[name]) for name in SHARDED]
    return quantized | {folder: folder for folder in floats}


@pytest.mark.parametrize("count", [2, 3])
def test_tensor_parallelism_matches_transformers_on_every_rank(device, count, tmp_path, monkeypatch):
    models, has_gpus = models_for(count, tmp_path), torch.cuda.device_count() >= count
    (tmp_path / "models").write_text("\n".join(map(str, models)))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("TRITON_INTERPRET", str(int(not has_gpus)))
    code = f"import sys, test_ranks; test_ranks.run_rank(int(sys.argv[1]), {count}, sys.argv[2], {has_gpus})"
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    ranks = [
        subprocess.Popen([sys.executable, "-c", f"{code}; import os; os._exit(0)", str(n), tmp_path])
        for n in range(count)
    ]
    try:
        assert [rank.wait(600) for rank in ranks] == [0] * count
    finally:
        for rank in ranks:
            rank.kill()
    for (folder, floats), rank in itertools.product(models.items(), range(count)):
        logits = torch.load(folder / f"{rank}.pt")
        np.testing.assert_allclose(logits, reference_logits(floats, IDS), atol=1e-3, err_msg=str(folder))
