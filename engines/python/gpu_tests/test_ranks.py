import itertools
import os
import subprocess
import sys

import pytest
import torch

from gpu_driving import load, logits_of, random_ids
from headrace.layers.rank import Rank
from tiny_models import ARCHITECTURES, save_model, save_quantized

IDS, CHUNKS = random_ids(20), [18, 1, 1]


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


def run_rank(rank, count, folder, has_gpus):
    device = torch.device(f"cuda:{rank}" if has_gpus else "cpu")
    if has_gpus:
        torch.cuda.set_device(rank)
    meeting = f"file://{folder}/meeting"
    torch.distributed.init_process_group("nccl" if has_gpus else "gloo", meeting, rank=rank, world_size=count)
    torch.save(logits_of(load(folder, device, num_ranks=count), IDS, CHUNKS), f"{folder}/{rank}.pt")


@pytest.mark.parametrize(("count", "is_hybrid"), [(2, False), (2, True), (3, False)])
def test_tensor_parallelism_gives_the_logits_of_one_rank(device, count, is_hybrid, tmp_path, monkeypatch):
    """Three ranks outnumber the KV heads. Two cut through experts, and through groups of AWQ."""
    if is_hybrid:
        save_model(tmp_path, "qwen3_next", **ARCHITECTURES["qwen3_next"])
    elif count == 2:
        tmp_path, _ = save_quantized(
            tmp_path, "awq", "qwen3_moe", 48, **ARCHITECTURES["qwen3_moe"] | {"moe_intermediate_size": 96}
        )
    else:
        save_model(tmp_path, attention_bias=True, mlp_bias=True, tie_word_embeddings=True)
    expected, has_gpus = logits_of(load(tmp_path, device), IDS, CHUNKS), torch.cuda.device_count() >= count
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
        assert [each.wait(240) for each in ranks] == [0] * count
    finally:
        for each in ranks:
            each.kill()
    for rank in range(count):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected, rtol=0, atol=1e-3)
