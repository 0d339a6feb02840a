"""Attention over many segments of keys, which threads share, from a cache of floats or of int8."""

from dataclasses import replace
from pydoc_data.topics import topics

import numpy as np
import pytest

from driving import engine_of, load, logits_of, random_ids, run, tokens_of
from headrace.contracts.errors import ConfigError
from headrace.contracts.request import Request, Sampling
from tiny_models import ARCHITECTURES, SMOLLM2, mean_kl, reference_logits, save_model

IDS = random_ids(1100)
FAMILIES = ["llama", "gemma4_text", "gpt_oss", "qwen3_5_text"]


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    shape = ARCHITECTURES.get(request.param, {}) | {"max_position_embeddings": 2048}
    return save_model(tmp_path_factory.mktemp("model"), request.param, **shape)


def test_prefill_and_split_decoding_equal_transformers(folder):
    expected, chunks = reference_logits(folder, IDS), [256, 255, 1, 1, 256, 256, 3, 1, 71]
    np.testing.assert_allclose(logits_of(load(folder, dtype="fp32", num_cores=2), IDS, chunks), expected, atol=1e-3)
    assert mean_kl(expected, logits_of(load(folder, kv_cache_dtype="int8", num_cores=2), IDS, chunks)) < 5e-3


@pytest.mark.parametrize("cache", ["auto", "int8"])
def test_the_bits_follow_neither_the_threads_nor_the_chunks_nor_stale_blocks(folder, cache):
    request = Request(0, (tuple(IDS[:1010]),), (30,), Sampling(temperature=0.9), seed=1, num_top_logprobs=2)
    alone = tokens_of(*run(engine_of(load(folder, kv_cache_dtype=cache, num_cores=1)), request))
    options = {"num_cores": 5, "max_rolling_batch_prefill_tokens": 201, "enable_prefix_caching": False}
    engine = engine_of(load(folder, kv_cache_dtype=cache, **options))
    run(engine, replace(request, prompts=(tuple(random_ids(1100, 1)),)))
    assert tokens_of(*run(engine, request)) == alone
    whole = replace(request, prompts=((*IDS[:1010], *(own.id for own in alone)),), max_tokens=(0,), scores_prompt=True)
    ((event,),) = run(engine, whole)
    assert [replace(own, rank=None) for own in event.scores[-30:]] == alone


def test_the_int8_cache_is_close_on_real_weights_and_about_half_the_size():
    halves, small = (load(SMOLLM2, kv_cache_dtype=cache) for cache in ("auto", "fp8_e4m3"))
    token_ids = halves.tokenizer.encode(topics["objects"], add_special_tokens=False)
    logits = [logits_of(runner, token_ids[:512], [256, 256]) for runner in (halves, small)]
    assert 0 < mean_kl(*logits) < 2e-3
    assert len(small.read_block(0, 0)) / len(halves.read_block(0, 0)) == 17 / 32


def test_latent_attention_refuses_the_int8_cache(tmp_path):
    with pytest.raises(ConfigError, match="kv_cache_dtype=int8: latent"):
        load(save_model(tmp_path, "deepseek_v3", **ARCHITECTURES["deepseek_v3"]), kv_cache_dtype="int8")
