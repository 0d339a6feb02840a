import logging
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

from gpu_driving import generate, load, logits_of, random_ids
from headrace.backends.native.gpu.weights import Placer
from headrace.contracts.adapter import Adapter
from headrace.contracts.request import Request, Sampling
from headrace.contracts.runner import Chunk
from headrace.kernels.gpu import attention, plain
from headrace.kernels.quantized import as_floats
from matmuls import KINDS, quantized
from published_models import save_compressed, save_fp8, save_mxfp4
from tiny_models import ARCHITECTURES, QUANTIZED, reference_logits, reference_model, save_model, save_quantized

IDS, CHUNKS = random_ids(42), [21, 1, 1, 19]
YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "original_max_position_embeddings": 64, "factor": 4.0}
MODELS = {
    "biases and tied embeddings": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "scaled positions": ("llama", {"rope_parameters": YARN}),
    "a window in one layer": ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
    **{name: (name, overrides) for name, overrides in ARCHITECTURES.items()},
}
PRESETS = ["W4A16_ASYM", "W8A8", "NVFP4", "FP8_DYNAMIC"]


@pytest.fixture(autouse=True)
def nothing_falls_back(caplog):
    yield
    ours = [record for record in caplog.get_records("call") if record.name.startswith("headrace")]
    assert not [record for record in ours if record.levelno >= logging.WARNING and "slower" in record.msg]


def assert_like(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_a_family_matches_transformers(device, name, tmp_path):
    model_type, overrides = MODELS[name]
    folder = save_model(tmp_path, model_type, **overrides)
    assert_like(logits_of(load(folder, device), IDS, CHUNKS), reference_logits(folder, IDS))


@pytest.mark.parametrize("options", [{"dtype": "fp16"}, {"dtype": "auto"}, {"dtype": "auto", "quantize": "int8"}])
def test_lower_precisions_stay_near(device, options, tmp_path):
    folder = save_model(tmp_path, dtype=torch.bfloat16, attention_bias=True)
    p = torch.tensor(reference_logits(folder, IDS)).log_softmax(-1)
    q = logits_of(load(folder, device, **options), IDS, CHUNKS).log_softmax(-1)
    assert 1e-8 < (p.exp() * (p - q)).sum(-1).mean() < (1e-3 if options["dtype"] == "fp16" else 2e-2)


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_quantised_checkpoint_gives_the_logits_of_the_weights_that_it_stands_for(device, name, tmp_path):
    packed, floats = save_quantized(tmp_path, **{"num_hidden_layers": 1} | QUANTIZED[name])
    assert_like(logits_of(load(packed, device), IDS[:9], [8, 1]), reference_logits(floats, IDS[:9]))


@pytest.mark.parametrize(
    "save",
    [save_mxfp4, partial(save_fp8, block_size=[32, 16]), *(partial(save_compressed, preset=name) for name in PRESETS)],
    ids=["mxfp4", "fp8", *PRESETS],
)
def test_a_checkpoint_with_scales_gives_the_logits_of_the_weights_that_it_stands_for(device, save, tmp_path):
    packed, floats = save(tmp_path)
    assert_like(logits_of(load(packed, device), IDS[:9], [8, 1]), reference_logits(floats, IDS[:9]))


@pytest.mark.parametrize("kind", KINDS)
def test_a_slice_of_any_quantised_matrix_keeps_its_values(device, kind):
    weight = quantized(kind, 8, 512)[:, 96:416]
    matrix = Placer(device, torch.float32, None).matrix(weight)
    rows = torch.eye(320, device=device)
    floats = plain.matmul(rows if matrix.order is None else rows[:, matrix.order], *matrix[:3], None).T.cpu()
    np.testing.assert_allclose(floats, as_floats(weight), atol=1e-6)


def test_int4_gives_the_logits_of_weights_that_are_as_near_as_four_bits_allow(device, tiny_llama):
    model, placer = reference_model(tiny_llama), Placer(device, torch.float32, None)
    for layer in (each for name, each in model.named_modules() if name.endswith("_proj")):
        product = placer.matrix(layer.weight.detach().numpy(), "int4")
        rounded = plain.matmul(
            torch.eye(layer.in_features, device=device)[:, product.order], *product[:3], None
        ).T.cpu()
        assert (rounded - layer.weight).std() < 0.08 * layer.weight.std()
        layer.weight.data = rounded
    expected = model(torch.tensor([IDS[:9]])).logits[0].detach()
    assert_like(logits_of(load(tiny_llama, device, quantize="int4"), IDS[:9], [8, 1]), expected)


def test_gemmas_results_may_pass_the_range_of_float16(device, tmp_path):
    model = reference_model(save_model(tmp_path, "gemma2", num_hidden_layers=1, **ARCHITECTURES["gemma2"]))
    model.model.layers[0].post_feedforward_layernorm.weight.data[0] = 1e6
    model.save_pretrained(tmp_path)
    logits = logits_of(load(tmp_path, device, dtype="fp16"), IDS[:9], [9])
    np.testing.assert_allclose(logits, reference_logits(tmp_path, IDS[:9]), atol=0.05)


def test_requests_in_one_batch_get_the_tokens_of_transformers(device, tiny_llama):
    prompts = [IDS[:35], IDS[:33], IDS[5:8]]
    requests = [Request(n, (tuple(each),), (4 + n,), Sampling(temperature=0)) for n, each in enumerate(prompts)]
    runner, model = load(tiny_llama, device, max_rolling_batch_prefill_tokens=20), reference_model(tiny_llama)
    for prompt, tokens in zip(prompts, generate(runner, *requests), strict=True):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=len(tokens), eos_token_id=None)
        assert (tokens, len(tokens) > 3) == (expected[0, len(prompt) :].tolist(), True)


def test_an_adapter_changes_its_own_rows_as_merged_weights_would(device, tiny_llama):
    model, runner, noise, factors = reference_model(tiny_llama), load(tiny_llama, device), np.random.default_rng(0), {}
    for name, layer in model.named_modules():
        if name.endswith("_proj") and not name.endswith(("0.self_attn.k_proj", "1.mlp.down_proj")):
            a, b = (
                noise.normal(0, 0.2, each).astype(np.float32)
                for each in ((3, layer.in_features), (layer.out_features, 3))
            )
            factors[name] = {"a": a, "b": b}
            layer.weight.data += torch.from_numpy(b @ a)
    adapter = Adapter(b"a", runner.pack_adapter(factors))
    (logits,) = runner.run([Chunk(IDS[:9], 0, [0], 9), Chunk(IDS[:9], 0, [1], 9, adapter=adapter)])
    assert_like(logits[:9].cpu(), reference_logits(tiny_llama, IDS[:9]))
    assert_like(logits[9:].cpu(), model(torch.tensor([IDS[:9]])).logits[0].detach())


def test_the_transformers_backend_uses_the_same_attention(device, tmp_path, monkeypatch):
    pytest.importorskip("accelerate", reason="transformers places a model on a device through it")
    caps, launch = set(), attention.launch
    monkeypatch.setattr(
        attention, "launch", lambda *given, **named: (caps.add(named.get("CAP")), launch(*given, **named))
    )
    folder = save_model(tmp_path, "gemma2", head_dim=16, sliding_window=9, attn_logit_softcapping=0.5)
    runner = load(folder, device, "transformers")
    caps.clear()
    assert_like(logits_of(runner, IDS, CHUNKS), reference_logits(folder, IDS))
    assert 0.5 in caps


def test_the_engine_and_the_benchmark_import_nothing_that_a_bare_host_lacks(pytestconfig):
    code = """
import sys
sys.path[:0] = [".", "engines/python"]
sys.modules.update(dict.fromkeys(["numba", "llvmlite", "msgspec", "psutil", "javaproperties", "llguidance", "typer"]))
sys.modules.update(dict.fromkeys(["gguf", "xxhash"]))
import benchmarks.gpu.contenders, headrace.backends.native.loader, headrace.engine.sampling.gpu
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
