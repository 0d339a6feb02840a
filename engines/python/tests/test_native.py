import gc
import os
import shutil
from dataclasses import replace
from pydoc_data.topics import topics

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from driving import CHUNKS, IDS, assert_native_logits, load, logits_of, random_ids, settings_of
from headrace.checkpoints.lora import load_adapter
from headrace.contracts.errors import ConfigError
from headrace.contracts.runner import Chunk
from headrace.planning.backend import name_backend
from tiny_models import (
    ARCHITECTURES,
    SMOLLM2,
    change_config,
    mean_kl,
    reference_logits,
    reference_model,
    save_adapter,
    save_model,
)
from vision_models import save_vision_model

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
    "phi-4-mini's partial RoPE": (
        "phi3",
        {"hidden_size": 96, "partial_rotary_factor": 0.75, "rope_scaling": {"rope_type": "default"}},
    ),
    "a hybrid with YaRN": (
        "qwen3_5_text",
        {**ARCHITECTURES["qwen3_5_text"], "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e3, **ORIGINAL}},
    ),
    "many experts, renormalised": (
        "qwen3_moe",
        {"num_experts": 40, "moe_intermediate_size": 8, "norm_topk_prob": True},
    ),
}
ROPES = [
    {"rope_type": "linear", "factor": 4.0},
    {"rope_type": "dynamic", "factor": 4.0},
    {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    {"rope_type": "yarn", **ORIGINAL},
    {"rope_type": "yarn", "truncate": False, "beta_fast": 8, "mscale": 1.0, "mscale_all_dim": 0.5, **ORIGINAL},
    {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [1.0, 1.5, 2.0, 3.0, 4.0, 4.0], **ORIGINAL},
]


def assert_matches_transformers(directory, **options):
    assert_native_logits(directory, reference_logits(directory, IDS), **options)


@pytest.mark.parametrize("name", MODELS)
def test_a_variant_of_a_family_matches_transformers(name, tmp_path):
    model_type, overrides = MODELS[name]
    assert_matches_transformers(save_model(tmp_path, model_type, **overrides))


def test_the_text_model_of_a_vision_language_model_matches_transformers(tmp_path):
    assert_matches_transformers(save_vision_model(tmp_path, "gemma3"))


def test_an_adapter_may_also_have_factors_for_the_vision_tower(tmp_path):
    import peft

    base = save_vision_model(tmp_path / "base", "gemma3")
    folder, runner = save_adapter(base, tmp_path / "adapter", target_modules=["q_proj"]), load(base, dtype="fp32")
    (logits,) = runner.run([Chunk(IDS[:9], 0, [0], 9, adapter=load_adapter(folder, runner))])
    expected = peft.PeftModel.from_pretrained(reference_model(base), folder)(torch.tensor([IDS[:9]])).logits[0]
    np.testing.assert_allclose(logits, expected.detach(), atol=3e-4)


@pytest.mark.parametrize("dropped", [None, "model.embed_tokens.weight"])
def test_a_stored_lm_head_outranks_a_config_that_ties_it(dropped, tmp_path):
    tensors = load_file(file := save_model(tmp_path) / "model.safetensors")
    save_file({name: each.clone() for name, each in tensors.items() if name != dropped}, file.with_name("new"))
    file.with_name("new").replace(file)
    change_config(tmp_path, tie_word_embeddings=True)
    assert_matches_transformers(tmp_path)


def test_bf16_halves_weights_that_are_stored_in_float32(tiny_llama, tmp_path):
    rounded, saved = load(tiny_llama, dtype="bf16"), load(save_model(tmp_path, dtype=torch.bfloat16))
    assert rounded.weights.num_bytes == saved.weights.num_bytes == load(tiny_llama).weights.num_bytes / 2
    assert mean_kl(reference_logits(tiny_llama, IDS), logits_of(rounded, IDS)) < 1e-3


@pytest.mark.parametrize(
    ("options", "backend"),
    [
        ({}, "transformers"),
        ({"max_model_len": 64}, "native"),
        ({"max_model_len": 64, "trust_remote_code": True}, "transformers"),
        ({"engine": "native"}, "native"),
    ],
)
def test_phi3_is_left_to_transformers_where_native_would_answer_otherwise(options, backend, tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [2.0] * 6, "rope_theta": 1000.0}
    save_model(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=64)
    change_config(tmp_path, auto_map={"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"})
    assert name_backend(tmp_path, settings_of(**options)) == backend
    if backend == "native":
        token_ids = IDS[: options.get("max_model_len")]
        logits = logits_of(load(tmp_path, dtype="fp32", **options), token_ids)
        np.testing.assert_allclose(logits, reference_logits(tmp_path, token_ids), atol=3e-4)


def test_experts_that_are_saved_as_one_tensor_match_transformers(tmp_path):
    save_model(tmp_path, "mixtral")
    save_file(reference_model(tmp_path).state_dict(), tmp_path / "stacked")
    (tmp_path / "stacked").replace(tmp_path / "model.safetensors")
    assert_matches_transformers(tmp_path)


def test_attention_over_several_spans_matches_transformers_whatever_the_chunks(tmp_path):
    options = {
        "use_sliding_window": True,
        "sliding_window": 300,
        "max_window_layers": 1,
        "max_position_embeddings": 700,
    }
    runner, token_ids = load(save_model(tmp_path, "qwen2", **options), dtype="fp32"), random_ids(700)
    logits = logits_of(runner, token_ids, [250, 250, 200])
    np.testing.assert_allclose(logits, reference_logits(tmp_path, token_ids), atol=1e-3)
    np.testing.assert_array_equal(logits, logits_of(runner, token_ids, [255, 1, 1, 254, 1, 1, 41, 1, 1, 144]))


@pytest.mark.parametrize("name", ["gemma2", "mixtral", "qwen3_5_text", "qwen3_next"])
def test_rows_whose_logits_are_unread_change_nothing_for_the_others(name, tmp_path):
    runner = load(save_model(tmp_path, name, **ARCHITECTURES[name]), quantize="int8")
    every = logits_of(runner, IDS)
    batch = [Chunk(IDS[:9], 0, [5], 0), Chunk(IDS, 0, [0, 1, 2, 3, 4], 70), Chunk(IDS[:20], 0, [6], 1)]
    batch = [replace(chunk, saved_states=[(chunk.end, number)]) for number, chunk in enumerate(batch)]
    np.testing.assert_array_equal(
        np.concatenate([each.copy() for each in runner.run(batch)]), every[[*range(80, 150), 19]]
    )


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("phi3", "all-linear"),
        ("qwen3_moe", ["q_proj", "o_proj"]),
        ("qwen3_5_text", "all-linear"),
        ("qwen3_next", ["in_proj_qkvz", "q_proj", "shared_expert_gate"]),
    ],
)
def test_an_adapter_of_fused_projections_or_beside_experts_matches_peft(name, targets, tmp_path):
    import peft

    base = save_model(tmp_path / "base", name, **ARCHITECTURES[name])
    folder, runner = save_adapter(base, tmp_path / "adapter", target_modules=targets), load(base, dtype="fp32")
    (logits,) = runner.run([Chunk(IDS[:30], 0, [0], 7, adapter=load_adapter(folder, runner), saved_states=[(30, 0)])])
    expected = peft.PeftModel.from_pretrained(reference_model(base), folder)(torch.tensor([IDS[:30]])).logits
    np.testing.assert_allclose(logits, expected[0, -7:].detach(), atol=3e-4)


@pytest.mark.parametrize("rope", ROPES, ids=lambda each: each["rope_type"])
def test_a_rope_scaling_matches_transformers(rope, tmp_path):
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


@pytest.mark.parametrize(
    ("options", "limit"),
    [({"dtype": "fp32"}, 1e-8), ({}, 1e-3), ({"quantize": "int8"}, 1e-2), ({"quantize": "int4"}, 0.25)],
)
def test_smollm2_matches_transformers(options, limit):
    runner = load(SMOLLM2, **options)
    token_ids = runner.tokenizer.encode(topics["execmodel"], add_special_tokens=True)[:200]
    assert mean_kl(reference_logits(SMOLLM2, token_ids), logits_of(runner, token_ids, [150, 1, 49])) < limit


def test_the_cache_takes_memory_only_as_it_is_used(tiny_llama):
    process = psutil.Process()
    load(tiny_llama)
    gc.collect()  # Or memory of earlier runners might be freed between the two readings.
    before = process.memory_info()
    runner = load(tiny_llama, max_batch_total_tokens=4_000_000)
    logits_of(runner, IDS)
    after = process.memory_info()
    assert after.vms - before.vms > 900e6
    assert after.rss - before.rss < 50e6


def test_weights_that_disagree_with_the_configuration_stop_the_load(tiny_llama, tmp_path):
    shutil.copytree(tiny_llama, tmp_path, dirs_exist_ok=True)
    change_config(tmp_path, intermediate_size=128)
    with pytest.raises(ConfigError, match=r"gate_proj.weight is F32 \[100, 72\], but config.json implies"):
        load(tmp_path)


@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_a_truncated_weights_file_stops_the_load(engine, tiny_llama, tmp_path):
    shutil.copytree(tiny_llama, tmp_path, dirs_exist_ok=True)
    os.truncate(tmp_path / "model.safetensors", 100_000)
    with pytest.raises(ConfigError, match="damaged or incomplete"):
        load(tmp_path, engine=engine)


def test_naming_native_for_another_architecture_says_why_not(tmp_path):
    with pytest.raises(ConfigError, match=r"option.engine=native: .* does not run the activation mish"):
        load(save_model(tmp_path, hidden_act="mish"), engine="native")
