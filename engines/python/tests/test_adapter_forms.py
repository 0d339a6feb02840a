"""Each form of adapter that PEFT saves, beside rows without one, on both backends and merged."""

import numpy as np
import peft
import pytest
import torch

from driving import IDS, load
from headrace.backends.transformers.merging import merge_adapter
from headrace.checkpoints.lora import load_adapter
from headrace.contracts.errors import ConfigError
from headrace.contracts.runner import MAX_LOGIT_ROWS, Chunk
from headrace.contracts.settings import Settings
from tiny_models import ARCHITECTURES, reference_logits, reference_model, save_adapter, save_model

VOCABULARY = ["embed_tokens", "lm_head"]
FORMS = {
    "DoRA": {"use_dora": True, "target_modules": "all-linear"},
    "DoRA of the vocabulary": {"use_dora": True, "target_modules": ["k_proj", *VOCABULARY]},
    "trained biases": {"bias": "all"},
    "biases of its own layers": {"bias": "lora_only", "use_dora": True},
    "a bias on B": {"lora_bias": True},
    "the embedding": {"target_modules": ["embed_tokens"]},
    "the head": {"target_modules": ["up_proj", "lm_head"]},
    "both, kept tied": {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True},
    "a whole embedding": {"modules_to_save": ["embed_tokens"]},
    "both whole": {"modules_to_save": VOCABULARY},
    "both whole, kept tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "some tokens": {"trainable_token_indices": IDS[:5]},
    "some tokens, by layer": {"trainable_token_indices": {"embed_tokens": IDS[3:9]}},
}
BASES = {
    "untied, with biases": {"model_type": "qwen2", "tie_word_embeddings": False},
    "tied, scaled and capped": {"model_type": "gemma2", **ARCHITECTURES["gemma2"], "tie_word_embeddings": True},
}


@pytest.fixture(scope="module", params=BASES)
def base(request, tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("base"), **BASES[request.param])


@pytest.fixture(scope="module")
def runners(base):
    return [load(base, dtype="fp32", engine=engine) for engine in ("native", "transformers")]


def logits_by_peft(model, adapter, ids):
    with torch.no_grad():
        return peft.PeftModel.from_pretrained(model, adapter)(torch.tensor([ids])).logits[0].numpy()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("form", FORMS)
def test_a_form_equals_peft(form, base, runners, tmp_path):
    folder, ids = save_adapter(base, tmp_path / "adapter", **FORMS[form]), IDS[: MAX_LOGIT_ROWS - 2]
    plain, expected = reference_logits(base, ids), logits_by_peft(reference_model(base), folder, ids)
    assert np.abs(expected - plain).max() > 0.01
    for runner in runners:
        adapter, blocks = load_adapter(folder, runner), np.arange(15).reshape(3, -1).tolist()
        batch = [
            Chunk(ids, 0, blocks[0], 5),
            Chunk(ids, 0, blocks[1], len(ids), adapter=adapter),
            Chunk(ids, 0, blocks[2], 1),
        ]
        logits = np.concatenate([rows.copy() for rows in runner.run(batch)])
        np.testing.assert_allclose(logits, np.concatenate([plain[-5:], expected, plain[-1:]]), atol=5e-4)
    if form == "a bias on B" and "gemma" in (base / "config.json").read_text():
        with pytest.raises(ConfigError, match="no place"):
            merge_adapter(folder, base, tmp_path / "merged", Settings())
    else:
        merge_adapter(folder, base, tmp_path / "merged", Settings())
        np.testing.assert_allclose(reference_logits(tmp_path / "merged", ids), expected, atol=5e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_added_tokens_need_a_merge_which_takes_them(base, runners, tmp_path):
    (model := reference_model(base)).resize_token_embeddings(model.config.vocab_size + 3, mean_resizing=False)
    model.save_pretrained(tmp_path / "resized")
    folder, ids = (
        save_adapter(tmp_path / "resized", tmp_path / "adapter", modules_to_save=VOCABULARY),
        [5, model.config.vocab_size - 1, 7],
    )
    with pytest.raises(ConfigError, match="resized vocabulary, so merge it"):
        load_adapter(folder, runners[0])
    merge_adapter(folder, base, tmp_path / "merged", Settings())
    np.testing.assert_allclose(
        reference_logits(tmp_path / "merged", ids), logits_by_peft(model, folder, ids), atol=5e-4
    )


def test_an_adapter_is_not_worked_out_against_weights_that_have_been_replaced(tmp_path):
    runner = load(base := save_model(tmp_path / "base"))
    folder = save_adapter(base, tmp_path / "adapter", use_dora=True)
    save_model(base, dtype=torch.bfloat16)
    with pytest.raises(ConfigError, match="files changed"):
        load_adapter(folder, runner)
