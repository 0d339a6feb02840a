import itertools
import os
import subprocess
import sys

import pytest
import torch

from gpu_driving import load, logits_of, random_ids
from headrace.backends.native.architecture import Architecture
from headrace.backends.native.shard import shard_of
from tiny_models import ARCHITECTURES, save_model, save_quantized

IDS, CHUNKS = random_ids(20), [18, 1, 1]


@pytest.mark.parametrize(("num_kv", "group"), [(1, 4), (2, 3), (3, 3), (8, 4)])
def test_the_shards_cover_a_model_once_and_each_query_has_its_key(num_kv, group):
    shape = Architecture(261, 64, 1000, num_kv * group, num_kv, 2, (None,), (None,), 1e-5, False, 1.0)
    for count in range(1, num_kv * group + 1):
        shards = [shard_of(shape, rank, count) for rank in range(count)]
        for name, size in {"queries": 2 * num_kv * group, "inner": 1000, "vocabulary": 261}.items():
            parts = [range(size)[getattr(each, name)] for each in shards]
            assert (all(parts), [*itertools.chain(*parts)]) == (True, [*range(size)])
        for each in shards:
            own = {head // group for head in range(each.queries.start // 2, each.queries.stop // 2)}
            assert own == set(range(each.keys.start // 2, each.keys.stop // 2))


def run_rank(rank, count, folder, has_gpus):
    device = torch.device(f"cuda:{rank}" if has_gpus else "cpu")
    if has_gpus:
        torch.cuda.set_device(rank)
    meeting = f"file://{folder}/meeting"
    torch.distributed.init_process_group("nccl" if has_gpus else "gloo", meeting, rank=rank, world_size=count)
    torch.save(logits_of(load(folder, device, num_ranks=count), IDS, CHUNKS), f"{folder}/{rank}.pt")


@pytest.mark.parametrize("count", [2, pytest.param(3, marks=pytest.mark.slow_install)])
def test_ranks_give_the_logits_of_one(device, count, tmp_path, monkeypatch):
    """Three ranks outnumber the key heads. Two cut through experts, and through groups of AWQ."""
    if count == 2:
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
