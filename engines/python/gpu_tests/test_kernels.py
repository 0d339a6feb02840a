import random

import pytest
import torch

from headrace.kernels.gpu import checks, plain
from headrace.kernels.gpu.trials import Heads, Trials
from matmul_kinds import matmul_kinds

pytestmark = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)


def compare_all(name, trials):
    trials = list(trials)
    assert trials
    for arguments in trials:
        checks.compare(name, arguments)


def random_heads(draw):
    num_kv, size = draw.choice([1, 2, 3]), draw.choice([8, 24, 64, 80, 128, 256])
    return Heads(num_kv * draw.choice([1, 3, 4, 20]), num_kv, size, draw.choice([size, size, 32]))


@pytest.mark.parametrize("seed", range(6))
def test_attention(device, dtype, seed):
    draw = random.Random(f"{dtype} {seed}")
    decoding = [(draw.randint(0, 300), 1) for _ in range(draw.randint(1, 3))]
    mixed = [(draw.choice([0, 16, draw.randint(1, 90)]), draw.choice([1, 2, 17, 33])) for _ in range(3)]
    cache_dtype = torch.float16 if dtype == torch.float32 and seed % 2 else dtype
    trials = Trials(device, dtype, seed).attend(
        random_heads(draw), cache_dtype, draw.choice([None, 3.0]), [decoding, mixed], has_sinks=seed >= 3
    )
    compare_all("attend", trials)


def test_attention_over_more_chunks_than_one_search_takes(device, dtype, monkeypatch):
    monkeypatch.setattr(plain, "_MAX_SCORES", 2000)  # The reference then takes the long chunk in parts.
    spans = [(70, 40), *((n % 20, 1) for n in range(130))]
    compare_all("attend", Trials(device, dtype).attend(Heads(2, 1, 16, 16), dtype, None, [spans]))


@pytest.mark.parametrize("seed", range(4))
def test_the_kernels_of_rows(device, dtype, seed):
    draw, trials = random.Random(f"{dtype} {seed}"), Trials(device, dtype, seed)
    compare_all("add_and_norm", trials.add_and_norm(draw.randint(1, 5000), seed >= 2, seed % 2 == 0))
    compare_all("norm", trials.norm(draw.randint(1, 5000)))
    compare_all(
        "rope_and_store", trials.rope_and_store(random_heads(draw), has_qk_norm=bool(seed % 2), norms_values=seed == 3)
    )
    compare_all("gate", trials.gate(draw.randint(1, 3000)))
    sizes = 1 + seed // 2, draw.randint(1, 200), 32 * draw.randint(1, 19)
    compare_all("matmul", trials.of("matmul", matmul_kinds(*sizes, dtype)[seed % 2 :: 2]))
    compare_all("perturb", trials.perturb(draw.randint(1, 3000)))


@pytest.mark.parametrize("seed", range(2))
def test_the_recurrent_kernels(device, dtype, seed):
    draw, trials = random.Random(f"{dtype} {seed}"), Trials(device, dtype, seed)
    compare_all("convolve", trials.convolve(draw.randint(1, 700), draw.randint(2, 5), bool(seed), not seed))
    compare_all("selective_scan", trials.selective_scan(1 + seed, 4, draw.choice([12, 128]), draw.choice([40, 64])))
    compare_all("delta_rule", trials.delta_rule(2, 2 + 4 * seed, draw.choice([12, 128]), draw.choice([40, 128])))
    compare_all("gated_norm", trials.gated_norm(3, draw.randint(1, 200)))


@pytest.mark.parametrize("fault", [lambda *given: plain.gate(*given) * 1.2, lambda *_: 1 / 0])
def test_a_faulty_kernel_gives_way_to_pytorch(device, dtype, fault, monkeypatch, caplog):
    assert checks.verified("gate", Trials(device, dtype).gate(99)) is checks.triton_kernel("gate")
    monkeypatch.setattr("headrace.kernels.gpu.rows.gate", fault)
    assert checks.verified("gate", Trials(device, dtype).gate(99)) is plain.gate
    assert "gate failed its check" in caplog.text
