"""AWQ, GPTQ and compressed-tensors checkpoints, on the CPU."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from driving import load, logits_of, random_ids, settings_of
from headrace.backends.native.support import why_unsupported
from headrace.checkpoints.awq_gptq import read_int4
from headrace.checkpoints.config import load_config
from headrace.checkpoints.lora import load_adapter
from headrace.checkpoints.safetensors import Checkpoint
from headrace.checkpoints.stored_weights import open_weights
from headrace.contracts.errors import ConfigError
from headrace.contracts.runner import Chunk
from headrace.kernels.quantized import as_floats
from published_models import save_compressed
from tiny_models import (
    QUANTIZED,
    change_config,
    mean_kl,
    reference_logits,
    reference_model,
    save_adapter,
    save_model,
    save_quantized,
)

IDS = random_ids(70)
NAME = "model.layers.0.mlp.down_proj"
PRESETS = {  # With the format that each is packed in.
    **{"W4A16": "int4", "W4A16_ASYM": "int4", "W8A16": "int8", "W8A8": "int8", "NVFP4": "nvfp4", "MXFP4A16": "mxfp4"},
    **dict.fromkeys(("FP8", "FP8_DYNAMIC", "FP8_BLOCK"), "fp8"),
}


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_checkpoint_gives_the_logits_of_the_weights_that_it_stands_for(name, tmp_path):
    packed, plain = save_quantized(tmp_path, **QUANTIZED[name])
    runner = load(packed)
    assert {matrix.form.name for matrix in runner.weights.block_matrices} == {"int4"}
    logits = logits_of(runner, IDS)
    assert mean_kl(reference_logits(plain, IDS), logits) < 6e-3  # The inputs are rounded to int8.
    np.testing.assert_array_equal(logits, logits_of(runner, IDS, [1, 9, 60]))


@pytest.mark.parametrize(("method", "desc_act"), [("awq", False), ("gptq", True), ("gptq_v2", False)])
def test_the_weights_are_taken_exactly(method, desc_act, tmp_path):
    packed, plain = save_quantized(tmp_path, method, group_size=48, desc_act=desc_act)
    config = {"quant_method": method.removesuffix("_v2"), "bits": 4, "group_size": 48}
    config |= {} if method == "awq" else {"format": method.upper()}
    runs, order = read_int4(Checkpoint(packed), NAME, 96, 192, config).in_runs()
    floats = as_floats(runs) * (order >= 0)
    np.testing.assert_array_equal(
        floats, load_file(plain / "model.safetensors")[f"{NAME}.weight"][:, order] * (order >= 0)
    )


def test_an_adapter_fits_reordered_weights(tmp_path):
    import peft

    packed, plain = save_quantized(tmp_path, "gptq", desc_act=True)
    folder, runner = save_adapter(plain, tmp_path / "adapter", target_modules="all-linear"), load(packed)
    (logits,) = runner.run([Chunk(IDS[:30], 0, [0], 30, adapter=load_adapter(folder, runner))])
    expected = (
        peft.PeftModel.from_pretrained(reference_model(plain), folder)(torch.tensor([IDS[:30]])).logits[0].detach()
    )
    assert mean_kl(expected, logits) < 3e-3 < mean_kl(expected, reference_logits(plain, IDS[:30])) / 10


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"bits": 8}, "other than FP8, FP4, 4-bit AWQ and GPTQ"),
        ({"checkpoint_format": "marlin"}, "the quantised layout marlin"),
        ({"dynamic": {"+:.*down_proj": {"bits": 8}}}, "each in its own way"),
        ({"group_size": 64}, r"scales is F16 \[3, 96\], but config.json implies"),
    ],
)
def test_what_cannot_be_read_is_named(changes, words, tmp_path):
    packed, _ = save_quantized(tmp_path, "gptq")
    change_config(packed, quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 32, **changes})
    with pytest.raises(ConfigError, match=words):
        load(packed, engine="native")


def test_a_group_without_a_scale_stops_the_load(tmp_path):
    tensors = load_file(file := save_quantized(tmp_path, "gptq")[0] / "model.safetensors")
    tensors[f"{NAME}.g_idx"][5] = 6
    save_file(tensors, file)
    with pytest.raises(ConfigError, match="g_idx names a group that has no scale"):
        load(file.parent)


@pytest.mark.parametrize("preset", PRESETS)
def test_compressed_tensors_keep_their_values_and_have_the_same_bits_in_any_chunks(preset, tmp_path):
    packed, floats = save_compressed(tmp_path, preset)
    weight, _ = open_weights(packed, load_config(str(packed), settings_of())).matrix(NAME, 128, 256)
    np.testing.assert_allclose(as_floats(weight), load_file(floats / "model.safetensors")[f"{NAME}.weight"], rtol=1e-6)
    runner = load(packed)
    assert {matrix.form.name for matrix in runner.weights.block_matrices} == {PRESETS[preset]}
    logits = logits_of(runner, IDS)
    assert mean_kl(reference_logits(floats, IDS), logits) < 0.01
    np.testing.assert_array_equal(logits, logits_of(runner, IDS, [1, 9, 60]))


@pytest.mark.parametrize(("order", "is_native"), [("group", False), ("weight", True)])
def test_experts_that_each_have_an_order_of_columns_are_left_to_transformers(order, is_native, tmp_path):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "actorder": order}
    quantization = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"all": {"weights": weights}},
    }
    change_config(save_model(tmp_path, "mixtral", num_local_experts=2), quantization_config=quantization)
    assert (why_unsupported(tmp_path) is None) == is_native
