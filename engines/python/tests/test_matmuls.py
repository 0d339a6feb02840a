"""The CPU's matrix product, under each instruction set."""

import os
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch

from driving import engine_of, load, random_ids, run, tokens_of
from headrace.checkpoints.gguf.blocks import UNPACKERS, unpack
from headrace.contracts.request import Request, Sampling
from headrace.kernels.cpu.formats import INT4
from headrace.kernels.cpu.isa import ISA, TARGET
from headrace.kernels.quantized import as_floats
from matmuls import FORMS, KINDS, as_stored, check, check_pruned, random_blocks
from tiny_models import mean_kl, reference_logits, save_model

# All other tests run on this CPU's own instruction set, so these leave that one out.
NARROWER = [("AVX2", "haswell", "+avx,+avx2,+fma,+f16c"), ("portable", "generic", "")]
EMULATED = {"emulated_arm": ("generic", "")}
if not ISA.prefetches_in_order:  # That script has Zen 4's kernels. A CPU name of its own keeps its cache apart.
    EMULATED["emulated_avx512"] = "broadwell", "+avx,+avx2,+fma,+f16c"
OTHER_CPU = """
import runpy, sys; sys.modules["torch"] = None
import numpy as np
from pathlib import Path
from driving import *
from headrace.contracts.request import Request, Sampling
from headrace.kernels.cpu.isa import ISA
runpy.run_module("matmuls", run_name="__main__")
folder, results = Path(sys.argv[1]), {}
for name, options in {"exact": {"dtype": "fp32"}, "half": {}, "int8": {"quantize": "int8"}}.items():
    runner = load(folder, **options)
    results[name] = logits_of(runner, random_ids(150))
    assert np.array_equal(results[name], logits_of(runner, random_ids(150), [1, 2, 3, 4, 5, 6, 7, 122]))
request = Request(0, ((5, 6),), (20,), Sampling(top_p=0.9))
results["sampled"] = [each.id for each in tokens_of(*run(engine_of(load(folder, dtype="fp32")), request))]
np.savez(folder / ISA.name, **results)
"""


def run_as(cpu, features, *arguments):
    if not set(filter(None, features.split(","))) <= set(TARGET[2].split(",")):
        pytest.skip("This CPU lacks the instructions.")
    own = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, *arguments], env=os.environ | own, check=True)


@pytest.mark.parametrize("form", FORMS, ids=lambda each: each.name)
@pytest.mark.parametrize("sizes", [(64, 96, 18), (608, 2208, 150)], ids=["small", "cut into slabs and bunches"])
def test_a_matmul_is_right_and_no_row_depends_on_the_others(form, sizes):
    check(form, *sizes)


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoints_quantised_weights_multiply_exactly_and_no_row_depends_on_the_others(kind):
    check(kind, 96, 768, 60)


@pytest.mark.parametrize("kind", UNPACKERS)
def test_a_gguf_type_keeps_the_values_that_the_gguf_package_gives(kind):
    blocks = random_blocks(kind, 8, 512)
    expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])
    has_codebook = kind.startswith(("IQ1", "IQ2", "IQ3", "NV"))  # Their scales are found again by a division.
    np.testing.assert_allclose(as_floats(unpack(kind, blocks)), expected, rtol=3e-7 * has_codebook)


@pytest.mark.skipif(not ISA.expands_bytes, reason="This CPU lacks the instruction.")
@pytest.mark.parametrize("share", [0.5, 0.9, 1.0])
def test_pruned_weights_are_smaller_and_give_the_bits_of_dense_ones(share):
    check_pruned(share)


def test_int4_errs_less_than_q4_0():
    weights = np.random.default_rng(0).standard_t(6, (64, 960)).astype(np.float32)
    theirs = gguf.dequantize(gguf.quantize(weights, kind := gguf.GGMLQuantizationType.Q4_0), kind)
    assert np.std(as_stored(INT4, weights)[1] - weights) < 0.9 * np.std(theirs - weights)


@pytest.mark.parametrize(("name", "cpu", "features"), [each for each in NARROWER if each[0] != ISA.name])
def test_the_narrower_instruction_sets_match_transformers_and_ignore_chunking(name, cpu, features, tmp_path):
    save_model(tmp_path, "qwen3", torch.bfloat16, head_dim=24)
    run_as(cpu, features, "-c", OTHER_CPU, tmp_path)
    results, expected = np.load(tmp_path / f"{name}.npz"), reference_logits(tmp_path, random_ids(150))
    np.testing.assert_allclose(results["exact"], expected, atol=3e-4)
    assert mean_kl(expected, results["half"]) < 1e-5
    assert mean_kl(expected, results["int8"]) < 3e-3
    request = Request(0, ((5, 6),), (20,), Sampling(top_p=0.9))
    assert results["sampled"].tolist() == [
        each.id for each in tokens_of(*run(engine_of(load(tmp_path, dtype="fp32")), request))
    ]


@pytest.mark.parametrize("script", EMULATED)
def test_the_matmuls_of_other_cpus_are_right_when_emulated(script):
    run_as(*EMULATED[script], "-m", script)
