"""What every family of the native backend must have, each on a small random model."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers

from driving import (
    CHUNKS,
    IDS,
    assert_native_logits,
    engine_of,
    load,
    logits_of,
    random_ids,
    run,
    settings_of,
    tokens_of,
)
from headrace.backends.native.cpu import store
from headrace.checkpoints.files import read_config
from headrace.checkpoints.lora import load_adapter
from headrace.checkpoints.pretrained_tokenizer import load_tokenizer
from headrace.contracts.errors import ConfigError
from headrace.contracts.request import Request, Sampling
from headrace.contracts.settings import Setting
from headrace.planning.check import examine
from published_models import WRAPPED, save_fp8, save_mxfp4, save_wrapped
from tiny_models import (
    ARCHITECTURES,
    change_config,
    mean_kl,
    reference_logits,
    reference_model,
    save_adapter,
    save_model,
)

SAMPLING = Sampling(temperature=0.9)
WATCHED = Request(0, (tuple(random_ids(90)),), (20,), SAMPLING, seed=11, num_top_logprobs=3)
CROWD = [Request(n, (tuple(random_ids(9 * n, n)),), (30,), SAMPLING, seed=n) for n in range(1, 4)]


@pytest.fixture(scope="module", params=ARCHITECTURES)
def folder(request, tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), request.param, **ARCHITECTURES[request.param])


def test_it_equals_transformers_with_the_same_bits_in_a_crowd_from_the_cache_and_with_drafts(folder):
    assert_native_logits(folder, reference_logits(folder, IDS))

    def engine(**options):
        return engine_of(load(folder, dtype="fp32", **options))

    alone = tokens_of(*run(cached := engine(num_cores=1, speculate=0), WATCHED))
    crowded = engine(num_cores=2, max_rolling_batch_prefill_tokens=23)
    assert tokens_of(run(crowded, *CROWD, WATCHED)[-1]) == alone

    (again,) = run(cached, WATCHED)
    assert (again[0].num_cached_tokens, tokens_of(again)) == (64, alone)

    # A replay after a crash, and scoring, take the answer so far as a prompt. Only scoring computes all of its rows.
    whole = WATCHED.prompts[0] + tuple(token.id for token in alone)
    ((scored,),) = run(engine(), replace(WATCHED, prompts=(whole,), max_tokens=(0,), scores_prompt=True))
    assert [replace(token, rank=None) for token in scored.scores[-len(alone) :]] == alone

    looping = replace(WATCHED, sampling=Sampling(temperature=50, allowed_token_ids=[5, 6]), max_tokens=(120,))
    assert tokens_of(*run(drafting := engine(), looping)) == tokens_of(*run(cached, looping))
    assert 0 < drafting.load().num_accepted_tokens < drafting.load().num_draft_tokens


@pytest.mark.parametrize(("quantize", "most_kl"), [("int8", 0.04), ("int4", 0.3)])
def test_quantised_it_stays_near_and_has_the_same_bits_in_any_chunks(folder, quantize, most_kl):
    runner = load(folder, quantize=quantize)
    logits = logits_of(runner, IDS, CHUNKS)
    assert 0 < mean_kl(reference_logits(folder, IDS), logits) < most_kl
    np.testing.assert_array_equal(logits_of(runner, IDS), logits)


def test_check_knows_the_size_of_int4_where_much_stays_int8(tmp_path, monkeypatch):
    shape = {"vocab_size": 32768, "hidden_size": 256, "num_attention_heads": 8, "intermediate_size": 1024}
    monkeypatch.setattr(store, "cache_dir", lambda kind: tmp_path / "cache" / kind)
    load(folder := save_model(tmp_path / "model", **shape), quantize="int4")
    packed_bytes = next(tmp_path.rglob("*.packed")).stat().st_size
    said = examine(str(folder), [], [Setting("option.quantize", "int4", "test")]).facts["Weights"]
    assert float(said.split()[1]) * 2**20 == pytest.approx(packed_bytes, rel=0.02)


def test_an_adapter_on_its_dense_layers_equals_peft(folder, tmp_path):
    import peft

    modules = reference_model(folder).named_modules()
    linears = [name for name, module in modules if type(module) is torch.nn.Linear]
    dense = [name for name in linears if not name.endswith(("lm_head", "kv_b_proj")) and "router" not in name]
    if read_config(folder)["model_type"] == "nemotron_h":  # PEFT refuses these, which its fused kernel would pass over.
        dense = [name for name in dense if not name.endswith("out_proj")]
    adapter, runner = save_adapter(folder, tmp_path, target_modules=dense), load(folder, dtype="fp32")
    expected = peft.PeftModel.from_pretrained(reference_model(folder), adapter)(torch.tensor([IDS])).logits[0]
    logits = logits_of(runner, IDS, CHUNKS, load_adapter(adapter, runner))
    np.testing.assert_allclose(logits, expected.detach(), atol=5e-4)


def test_an_adapter_of_the_projection_that_latent_attention_absorbs_is_refused(tmp_path):
    base = save_model(tmp_path / "base", "glm4_moe_lite", **ARCHITECTURES["glm4_moe_lite"])
    with pytest.raises(ConfigError, match="kv_b_proj"):
        load_adapter(save_adapter(base, tmp_path / "adapter", target_modules=["kv_b_proj"]), load(base))


@pytest.mark.parametrize("model_type", WRAPPED)
def test_the_text_model_of_a_published_vision_language_model(model_type, tmp_path):
    assert_native_logits(tmp_path, save_wrapped(tmp_path, model_type)(torch.tensor([IDS])).logits[0].detach())


def test_a_mistral_that_lists_its_layer_types(tmp_path):
    expected = reference_logits(save_model(tmp_path, "ministral", **ARCHITECTURES["ministral"]), IDS)
    change_config(tmp_path, model_type="mistral", architectures=["MistralForCausalLM"])
    assert_native_logits(tmp_path, expected)


@pytest.mark.parametrize(
    "layout", [(None,), ([32, 16],), (None, "llama", "_scale"), ([32, 16], "gpt_oss"), (None, "gpt_oss")], ids=str
)
def test_an_fp8_checkpoint_gives_the_logits_of_the_weights_that_it_stands_for(layout, tmp_path):
    packed, floats = save_fp8(tmp_path, *layout)
    assert_native_logits(packed, reference_logits(floats, IDS))


def test_an_fp8_checkpoint_keeps_its_size_by_default_and_its_shapes_are_checked(tmp_path):
    packed, _ = save_fp8(tmp_path, None)
    assert {matrix.form.name for matrix in load(packed).weights.block_matrices} == {"fp8"}
    assert {matrix.form.widened.name for matrix in load(packed, quantize="int8").weights.block_matrices} == {"int8"}
    change_config(packed, intermediate_size=64)
    assert "gate_proj" in examine(str(packed), [], []).errors[0]


def test_mistral_small_gets_its_processors_chat_template_and_the_word_splitting_of_its_training(tmp_path):
    save_wrapped(tmp_path, "mistral3")
    change_config(tmp_path, transformers_version="4.50.0")
    vocabulary = {f"{number}a": number for number in range(131_072)} | {"a": 131_072}
    stored = Tokenizer(models.BPE(vocabulary, []))  # `transformers` mends only a tokenizer of about Mistral's size.
    stored.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    stored.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").unlink(missing_ok=True)
    (tmp_path / "chat_template.json").write_text('{"chat_template": "{{ messages[0].content }}!"}')
    tokenizer = load_tokenizer(str(tmp_path), None, settings_of())
    words = tokenizer.pretrained.backend_tokenizer.pre_tokenizer.pre_tokenize_str("JavaScript")
    assert [word for word, _ in words] == ["Java", "Script"]
    assert tokenizer.chat_template.endswith("!")


def test_mxfp4_experts_give_the_logits_of_the_weights_that_they_stand_for(tmp_path):
    """Their inputs are rounded to int8, so the logits are not equal."""
    packed, floats = save_mxfp4(tmp_path)
    assert mean_kl(reference_logits(floats, IDS), logits_of(load(packed), IDS, CHUNKS)) < 2e-3
