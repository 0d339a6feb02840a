import json
import os
import shutil
import subprocess
import sys
from pydoc_data.topics import topics

import numpy as np
import psutil
import pytest
import torch

from driving import engine_of, load, logits_of, random_ids, run, tokens_of
from headrace.backends.native.cpu_runner import CpuRunner
from headrace.contracts.errors import ConfigError
from headrace.contracts.request import Request, Sampling
from headrace.kernels.cpu.isa import TARGET
from tiny_models import SMOLLM2, reference_logits, save_model

IDS = random_ids(150)
CHUNKS = [70, 1, 1, 37, 41]
ORIGINAL = {"original_max_position_embeddings": 64, "factor": 4.0}
MODELS = {
    "llama": ("llama", {}),
    "biases and tied embeddings": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "one key head for 11, of size 80": (
        "llama",
        {"hidden_size": 66, "num_attention_heads": 11, "num_key_value_heads": 1, "head_dim": 80},
    ),
    "no grouping, size 128": ("llama", {"num_attention_heads": 2, "head_dim": 128}),
    "shards": ("llama", {"shard_size": "50KB"}),
    "mistral": ("mistral", {"sliding_window": 45}),
    "mistral, no window": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 24}),
}
ROPES = [
    {"rope_type": "linear", "factor": 4.0},
    {"rope_type": "dynamic", "factor": 4.0},
    {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    {"rope_type": "yarn", **ORIGINAL},
    {"rope_type": "yarn", "truncate": False, "beta_fast": 8, "mscale": 1.0, "mscale_all_dim": 0.5, **ORIGINAL},
    {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [1.0, 1.5, 2.0, 3.0, 4.0, 4.0], **ORIGINAL},
]


def mean_kl(expected, actual):
    p, q = (torch.tensor(each).double().log_softmax(-1) for each in (expected, actual))
    return float((p.exp() * (p - q)).sum(-1).mean())


def assert_matches_transformers(directory, **options):
    runner = load(directory, dtype="fp32", **options)
    assert isinstance(runner, CpuRunner)
    np.testing.assert_allclose(logits_of(runner, IDS, CHUNKS), reference_logits(directory, IDS), atol=3e-4)


@pytest.mark.parametrize("name", MODELS)
def test_an_architecture_matches_transformers(name, tmp_path):
    model_type, overrides = MODELS[name]
    assert_matches_transformers(save_model(tmp_path, model_type, **overrides))


@pytest.mark.parametrize("rope", ROPES, ids=lambda each: each["rope_type"])
def test_a_rotary_scaling_matches_transformers(rope, tmp_path):
    assert_matches_transformers(save_model(tmp_path, rope_parameters={"rope_theta": 1000.0, **rope}))


@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_a_rope_factor_setting_equals_a_model_saved_with_it(engine, tmp_path):
    saved = save_model(
        tmp_path / "saved", rope_parameters={"rope_theta": 10000.0, "rope_type": "linear", "factor": 2.5}
    )
    runner = load(save_model(tmp_path / "plain"), dtype="fp32", engine=engine, rope_factor=2.5)
    np.testing.assert_allclose(logits_of(runner, IDS, CHUNKS), reference_logits(saved, IDS), atol=3e-4)


def test_dynamic_scaling_past_the_trained_length_matches_transformers_at_the_set_length(tmp_path):
    rope = {"rope_theta": 1000.0, "rope_type": "dynamic", "factor": 4.0}
    assert_matches_transformers(
        save_model(tmp_path, max_position_embeddings=64, rope_parameters=rope), max_model_len=len(IDS)
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights_are_widened_exactly(dtype, tmp_path):
    assert_matches_transformers(save_model(tmp_path, dtype=dtype))


@pytest.mark.parametrize(("options", "limit"), [({"dtype": "fp32"}, 1e-8), ({}, 1e-3), ({"quantize": "int8"}, 1e-2)])
def test_smollm2_matches_transformers(options, limit):
    runner = load(SMOLLM2, **options)
    token_ids = runner.tokenizer.encode(topics["execmodel"], add_special_tokens=True)[:200]
    assert mean_kl(reference_logits(SMOLLM2, token_ids), logits_of(runner, token_ids, [150, 1, 49])) < limit


OTHER_CPU = """
import sys; sys.modules["torch"] = None
import numpy as np
from pathlib import Path
from driving import *
from headrace.contracts.request import Request, Sampling
from headrace.kernels.cpu.isa import ISA
folder, results = Path(sys.argv[1]), {}
for name, options in {"exact": {"dtype": "fp32"}, "half": {}, "int8": {"quantize": "int8"}}.items():
    runner = load(folder, **options)
    results[name] = logits_of(runner, random_ids(150))
    assert np.array_equal(results[name], logits_of(runner, random_ids(150), [1, 2, 3, 4, 5, 6, 7, 122]))
request = Request(0, ((5, 6),), (20,), Sampling(top_p=0.9))
results["sampled"] = [each.id for each in tokens_of(*run(engine_of(load(folder, dtype="fp32")), request))]
np.savez(folder / ISA.name, **results)
"""


@pytest.mark.parametrize(
    ("name", "cpu", "features"), [("AVX2", "haswell", "+avx,+avx2,+fma,+f16c"), ("portable", "generic", "")]
)
def test_the_narrower_instruction_sets_match_transformers_and_ignore_chunking(name, cpu, features, tmp_path):
    if not set(filter(None, features.split(","))) <= set(TARGET[2].split(",")):
        pytest.skip("This CPU lacks the instructions.")
    save_model(tmp_path, "qwen3", torch.bfloat16, head_dim=24)
    environment = {
        **os.environ,
        "NUMBA_CPU_NAME": cpu,
        "NUMBA_CPU_FEATURES": features,
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    subprocess.run([sys.executable, "-c", OTHER_CPU, tmp_path], env=environment, check=True)
    results, expected = np.load(tmp_path / f"{name}.npz"), reference_logits(tmp_path, IDS)
    np.testing.assert_allclose(results["exact"], expected, atol=3e-4)
    assert mean_kl(expected, results["half"]) < 1e-5
    assert mean_kl(expected, results["int8"]) < 3e-3
    request = Request(0, ((5, 6),), (20,), Sampling(top_p=0.9))
    assert results["sampled"].tolist() == [
        each.id for each in tokens_of(*run(engine_of(load(tmp_path, dtype="fp32")), request))
    ]


def test_the_cache_takes_memory_only_as_it_is_used(tiny_llama):
    process = psutil.Process()
    load(tiny_llama)
    before = process.memory_info()
    runner = load(tiny_llama, max_batch_total_tokens=2_000_000)
    logits_of(runner, IDS)
    after = process.memory_info()
    assert after.vms - before.vms > 900e6
    assert after.rss - before.rss < 50e6


def test_weights_that_disagree_with_the_configuration_stop_the_load(tiny_llama, tmp_path):
    shutil.copytree(tiny_llama, tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "intermediate_size": 128}))
    with pytest.raises(ConfigError, match=r"gate_proj.weight is F32 \[100, 72\], but config.json implies"):
        load(tmp_path)


@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_a_truncated_weights_file_stops_the_load(engine, tiny_llama, tmp_path):
    shutil.copytree(tiny_llama, tmp_path, dirs_exist_ok=True)
    os.truncate(tmp_path / "model.safetensors", 100_000)
    with pytest.raises(ConfigError, match="damaged or incomplete"):
        load(tmp_path, engine=engine)


def test_naming_native_for_another_architecture_says_why_not(tmp_path):
    with pytest.raises(ConfigError, match=r"option.engine=native: .* does not run the activation gelu"):
        load(save_model(tmp_path, hidden_act="gelu"), engine="native")
