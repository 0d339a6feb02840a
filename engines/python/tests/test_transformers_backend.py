import numpy as np
import pytest
import torch

from driving import engine_of, load, logits_of, random_ids, run, tokens_of
from headrace.backends.transformers import precision
from headrace.backends.transformers.paged_runner import PagedRunner
from headrace.backends.transformers.slot_runner import SlotRunner
from headrace.contracts.errors import ConfigError
from headrace.contracts.request import Request, Sampling
from published_models import save_wrapped
from tiny_models import GPT2, reference_logits, reference_model, save_model


def assert_batch_matches_transformers(runner, source):
    assert_batch_matches(runner, reference_model(source))


def assert_batch_matches(runner, model):
    prompts = [random_ids(70), random_ids(3, 1), random_ids(70)[:50], [7], random_ids(20, 2)]
    options = {"sampling": Sampling(temperature=0), "num_top_logprobs": 0}
    requests = [Request(n, (tuple(each),), (6,), scores_prompt=n == 0, **options) for n, each in enumerate(prompts)]
    for prompt, events in zip(prompts, run(engine_of(runner), *requests), strict=True):
        scored = [*events[0].scores, *tokens_of(events)]
        token_ids = prompt + [each.id for each in tokens_of(events)]
        with torch.no_grad():
            expected = model(torch.tensor([token_ids[:-1]])).logits[0].log_softmax(-1)[-len(scored) :]
        assert expected[-6:].argmax(-1).tolist() == token_ids[-6:]
        wanted = [float(row[each.id]) for row, each in zip(expected, scored, strict=True)]
        assert [each.logprob for each in scored] == pytest.approx(wanted, abs=1e-3)


def test_gpt2_gets_this_backend_and_matches_transformers_in_a_batch():
    runner = load(GPT2, dtype="fp32", max_rolling_batch_prefill_tokens=40)
    assert isinstance(runner, PagedRunner)
    assert_batch_matches_transformers(runner, GPT2)


@pytest.mark.parametrize(
    ("model_type", "overrides", "kind"),
    [
        ("llama", {}, PagedRunner),
        ("mistral", {"sliding_window": 9}, PagedRunner),
        ("granite", {"logits_scaling": 3.0, "attention_multiplier": 0.2}, PagedRunner),
        ("gpt_neox", {}, PagedRunner),
        ("gemma2", {"head_dim": 16, "sliding_window": 9, "attn_logit_softcapping": 1.0}, PagedRunner),
        ("phimoe", {"sliding_window": 9, "num_local_experts": 2}, SlotRunner),
        ("bloom", {}, SlotRunner),
        ("mamba", {}, SlotRunner),
    ],
)
def test_a_model_is_paged_where_that_is_exact_and_else_keeps_its_own_cache(model_type, overrides, kind, tmp_path):
    runner = load(
        save_model(tmp_path, model_type, **overrides), engine="transformers", dtype="fp32", max_rolling_batch_size=3
    )
    assert isinstance(runner, kind)
    assert_batch_matches_transformers(runner, tmp_path)


@pytest.mark.parametrize("model_type", ["idefics3", "mistral3", "qwen3_vl", "gemma4", "qwen3_5"])
def test_a_vision_language_model_generates_from_text(model_type, tmp_path):
    model = save_wrapped(tmp_path, model_type)
    assert_batch_matches(load(tmp_path, engine="transformers", dtype="fp32"), model)


@pytest.mark.parametrize(("features", "expected"), [({}, torch.float32), ({"avx512bf16": True}, torch.bfloat16)])
def test_bfloat16_is_widened_on_a_cpu_that_would_emulate_it(features, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(precision, "get_host_cpu_features", lambda: features)
    assert load(save_model(tmp_path, "bloom", torch.bfloat16))._model.dtype == expected


def test_a_finished_requests_own_cache_is_freed(tmp_path):
    runner = load(save_model(tmp_path, "bloom"))
    engine = engine_of(runner)
    for number, length in enumerate([2, 9]):
        engine.add(Request(number, (tuple(random_ids(5, number)),), (length,), Sampling(allowed_token_ids=[5])))
    held = []
    while not engine.is_idle:
        engine.step()
        held.append(len(runner._caches))
    assert (max(held), held[-2], held[-1]) == (2, 1, 0)


def test_the_default_half_precision_cache_stays_close(tiny_llama):
    runner, token_ids = load(tiny_llama, engine="transformers"), random_ids(100)
    np.testing.assert_allclose(
        logits_of(runner, token_ids, [80, 1, 19]), reference_logits(tiny_llama, token_ids), atol=0.03
    )


def test_a_model_with_no_cache_stops_the_load(tmp_path):
    with pytest.raises(ConfigError, match="returns no cache"):
        load(save_model(tmp_path, "openai-gpt"))


def test_quantising_is_refused_by_name(tiny_llama):
    with pytest.raises(ConfigError, match=r"option\.quantize=int8: only native and onnxruntime can"):
        load(tiny_llama, engine="transformers", quantize="int8")
