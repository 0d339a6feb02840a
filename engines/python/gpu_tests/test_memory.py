import pytest
import torch

from gpu_driving import load, settings_of
from headrace.backends import gpu_memory
from headrace.backends.native.gpu.placed import PlacedModel
from headrace.contracts.cache import Footprint
from headrace.contracts.errors import ConfigError, NoMemoryError
from headrace.contracts.plan import Share

MB = 1 << 20


def sized(monkeypatch, free_mb, num_models=1, parts=(16,), **options):
    """On a card of 1,000 MB, of which the weights hold 400 and a step needs 50 more. A token takes 1/16 MB."""
    batches = []
    with monkeypatch.context() as patch:
        patch.setattr(gpu_memory, "_working_bytes", lambda step, gpus: (step(), 50 * MB)[1])
        patch.setattr(gpu_memory, "_memory_of", lambda gpu: (free_mb * MB, 1000 * MB, 400 * MB))
        patch.setattr(gpu_memory, "least_of_ranks", lambda values, *_: values)
        share, settings = Share(1, 0, 0.5, "cuda:0", num_models=num_models), settings_of(**options)
        capabilities = gpu_memory.gpu_capabilities(
            lambda batch, _: batches.append(batch),
            share,
            settings,
            1024,
            0,
            {torch.device("cuda", n): Footprint(MB // each) for n, each in enumerate(parts)},
        )
    assert sum(len(chunk.token_ids) for chunk in batches[0]) == capabilities.max_step_tokens == 2048
    return capabilities.num_blocks


def test_the_cache_takes_what_the_share_leaves(monkeypatch):
    assert sized(monkeypatch, 600) == 450
    assert sized(monkeypatch, 600, gpu_memory_utilization=0.625) == 175
    assert sized(monkeypatch, 600, num_models=2) == 56
    assert sized(monkeypatch, 600, parts=(16, 64)) == 450  # The GPU with more of the layers fills first.
    assert sized(monkeypatch, 280) == 200  # Another process holds some.


def test_too_little_room_says_what_to_change(monkeypatch):
    with pytest.raises(NoMemoryError, match=r"Raise option.gpu_memory_utilization.*option.quantize=int8"):
        sized(monkeypatch, 600, gpu_memory_utilization=0.4)
    with pytest.raises(ConfigError, match=r"gpu_memory_utilization=90: expected a share"):
        sized(monkeypatch, 600, gpu_memory_utilization=90)


def test_running_out_at_load_says_what_to_lower(device, tiny_llama, monkeypatch):
    def allocate(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    monkeypatch.setattr(PlacedModel, "new_caches", allocate)
    with pytest.raises(NoMemoryError, match=r"lower option.max_rolling_batch_prefill_tokens"):
        load(tiny_llama, device)
