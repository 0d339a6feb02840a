import os

import pytest

from driving import settings_of
from headrace.backends.sizing import paged_capabilities
from headrace.contracts.cache import Footprint
from headrace.contracts.errors import ConfigError
from headrace.contracts.plan import Share
from headrace.planning.machine import allowed_cpus, available_memory_bytes, share_out

VERSION_2 = {
    "proc/self/cgroup": "0::/pod/box\n",
    "sys/fs/cgroup/pod/cpu.max": "150000 100000\n",
    "sys/fs/cgroup/pod/memory.max": "9000\n",
    "sys/fs/cgroup/pod/memory.stat": "anon 1000\nfile 7000\n",
    "sys/fs/cgroup/pod/box/cpu.max": "max 100000\n",
    "sys/fs/cgroup/pod/box/memory.max": "max\n",
}
VERSION_1 = {  # As in a container, which sees its own group at the root of each mount.
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000\n",
    "sys/fs/cgroup/memory/memory.stat": "cache 7000\ntotal_rss 1000\n",
}


@pytest.mark.parametrize("files", [VERSION_2, VERSION_1])
def test_a_control_group_limits_cpus_and_memory(files, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (allowed_cpus(tmp_path), available_memory_bytes(tmp_path)) == (1, 8000)


def test_without_control_groups_the_affinity_mask_counts(tmp_path):
    assert allowed_cpus(tmp_path) == len(os.sched_getaffinity(0))


def test_workers_share_the_cpus_unless_the_count_is_set():
    assert share_out(settings_of(), num_workers=allowed_cpus()).num_threads == 1
    assert share_out(settings_of(num_cores=5), num_workers=2).num_threads == 5


def size(spare_bytes, token_bytes=1000, groups=(), **options):
    share = Share(1, memory_bytes=1000 + spare_bytes, cache_share=0.5)
    return paged_capabilities(
        share, settings_of(**options), 8192, 16, Footprint(token_bytes, *groups), weight_bytes=1000
    )


def test_the_models_of_one_server_share_half_the_spare_memory():
    assert share_out(settings_of(), num_workers=1, num_models=4).cache_share == 1 / 8


def test_old_prefixes_get_a_small_allowance_unless_the_size_is_set():
    assert size(1 << 40, token_bytes=1 << 20).max_idle_blocks == 384 // 16
    assert size(1 << 40, token_bytes=1 << 20, max_batch_total_tokens=16000).max_idle_blocks == 1000


@pytest.mark.parametrize("spare_bytes", [12_000_000, 80_000_000, 1 << 40])
def test_the_groups_share_one_budget_and_each_holds_one_context(spare_bytes):
    sized = size(spare_bytes, groups=(4000, 100, 500_000))
    full, window, states = sized.num_blocks * 16, sized.window_blocks.num_blocks * 16, sized.states.num_blocks
    assert full * 1000 + window * 4000 + states * 500_000 <= spare_bytes / 2
    assert full >= sized.max_model_len >= 800
    assert window >= 100 + sized.max_step_tokens
    assert states >= 2


@pytest.mark.parametrize("options", [{}, {"max_model_len": 8000}])
def test_a_context_that_takes_the_whole_budget_leaves_states_for_a_batch(options):
    assert size(16_000_000, groups=(0, 0, 100_000), **options).states.num_blocks >= 26


def test_a_tight_budget_holds_as_many_short_sequences_as_if_no_layer_had_a_window():
    windowed, plain = size(16_000_000, groups=(5000, 100)), size(16_000_000, token_bytes=6000)
    assert min(windowed.num_blocks, windowed.window_blocks.num_blocks) >= plain.num_blocks


def test_a_window_lets_a_small_cache_hold_a_long_context():
    assert size(3_200_000, token_bytes=0, groups=(1000, 512)).max_model_len == 8192


def test_the_cache_takes_its_share_of_the_spare_memory_and_bounds_the_context():
    capabilities = size(3_200_000)
    assert (capabilities.num_blocks, capabilities.max_model_len) == (100, 1600)


@pytest.mark.parametrize(
    ("options", "spare_bytes", "message"),
    [
        ({"max_model_len": 8192}, 3_200_000, "option.max_model_len=8192: the KV cache holds only 1600 tokens"),
        ({"max_batch_total_tokens": 99999}, 3_200_000, "option.max_batch_total_tokens=99999: that takes 95 MiB"),
        ({}, -5, "no memory for a KV cache"),
    ],
)
def test_a_cache_that_cannot_fit_stops_the_load(options, spare_bytes, message):
    with pytest.raises(ConfigError, match=message):
        size(spare_bytes, **options)
