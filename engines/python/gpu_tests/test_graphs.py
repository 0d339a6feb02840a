"""With no GPU only the capture is replaced: by one that runs the work again on the tensors that it had then."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gpu_driving import generate, load, random_ids
from headrace.backends.native.gpu import graphs
from headrace.contracts.request import Request, Sampling
from headrace.contracts.runner import Chunk
from tiny_models import ARCHITECTURES, save_model


class Capturable(TorchDispatchMode):
    """Refuses what would make the host wait for the device."""

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        assert function.overloadpacket not in (torch.ops.aten._local_scalar_dense, torch.ops.aten.nonzero)
        return function(*arguments, **keywords or {})


def replayer(work, device, pools):
    with Capturable():
        work()
    return work


@pytest.fixture(autouse=True)
def capture(device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(graphs, "capture", replayer)


def small(folder, device, batch_size=5, **options):
    return load(
        folder,
        device,
        max_rolling_batch_size=batch_size,
        max_batch_total_tokens=256,
        **{"enforce_eager": False} | options,
    )


def test_graphs_give_the_eager_tokens_as_the_batch_shrinks(device, tiny_llama, monkeypatch):
    requests = [Request(n, (tuple(random_ids(12 + n, n)),), (2 + n,), Sampling(), seed=n) for n in range(5)]
    runner, sizes = small(tiny_llama, device), []
    replay = runner.graphs.replay
    monkeypatch.setattr(runner.graphs, "replay", lambda batch: (sizes.append(len(batch)), replay(batch))[1])
    assert generate(runner, *requests) == generate(small(tiny_llama, device, enforce_eager=True), *requests)
    assert sizes == [5, 4, 3, 2, 1]


@pytest.mark.parametrize("name", ["qwen3_5_text", "gemma4_text", "ministral3", "nemotron_h", "deepseek_v3"])
def test_graphs_carry_every_kind_of_cache_from_step_to_step(device, name, tmp_path):
    requests = [Request(n, (tuple(random_ids(15 + n, n)),), (2 + n,), Sampling(), seed=n) for n in range(2)]
    runner = small(folder := save_model(tmp_path, name, **ARCHITECTURES[name]), device, batch_size=2)
    assert runner.graphs
    assert generate(runner, *requests) == generate(small(folder, device, enforce_eager=True), *requests)


@pytest.mark.parametrize("cache", ["auto", "int8"])
def test_drafts_are_verified_inside_a_graph(device, tiny_llama, monkeypatch, cache):
    request = Request(0, ((5, 6) * 7,), (8,), Sampling(temperature=0, logit_bias={5: 99.0}))
    runner, sizes = small(tiny_llama, device, kv_cache_dtype=cache), []
    replay = runner.graphs.replay
    monkeypatch.setattr(runner.graphs, "replay", lambda batch: (sizes.append(len(batch)), replay(batch))[1])
    assert generate(runner, request) == [[5] * 8]
    assert max(sizes) > 1


def test_experts_are_routed_inside_a_graph(device, tmp_path):
    folder = save_model(tmp_path, "mixtral", num_local_experts=3, num_hidden_layers=1)
    assert load(folder, device, max_rolling_batch_size=2, max_batch_total_tokens=256, enforce_eager=False).graphs


def test_padding_writes_nowhere_and_an_earlier_step_leaves_nothing_behind(device, tiny_llama):
    runner = small(tiny_llama, device)
    list(runner.run([Chunk([9], 0, [n], 1) for n in range(4, 8)]))
    caches = [store for pair in runner.caches.values() for store in pair]
    for store in caches:
        store.fill_(7)
    (logits,) = runner.run([Chunk([5], 17, [0, n], 1) for n in (1, 2, 3)])
    assert (len(logits), (torch.stack(caches) != 7).any(-1).flatten(0, 1).any(0).nonzero().flatten().tolist()) == (
        3,
        [17, 33, 49],
    )


@pytest.mark.parametrize(
    ("faulty", "warning"),
    [
        (lambda work, *_: (work(), lambda: None)[1], "failed its check"),
        (lambda *_: 1 / 0, "could not be captured"),
    ],
)
def test_a_faulty_graph_is_not_used(device, tiny_llama, faulty, warning, monkeypatch, caplog):
    monkeypatch.setattr(graphs, "capture", faulty)
    assert (small(tiny_llama, device).graphs, warning in caplog.text) == (None, True)


def test_plain_attention_is_never_captured(device, tiny_llama, monkeypatch):
    monkeypatch.setattr("headrace.kernels.gpu.attention.attend", None)
    assert small(tiny_llama, device).graphs is None
