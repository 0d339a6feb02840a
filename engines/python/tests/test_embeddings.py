"""Embeddings equal those of sentence-transformers, from the files that it saves."""

import json

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from driving import ask, load_task
from headrace.contracts.errors import ConfigError
from tiny_models import save_bert, save_model

TEXTS = [
    "Short",
    " A line\n",
    "UPPER [SEP] case",
    "A text that is longer than the tokens which the model reads. " * 400,
]
PROMPT = {"prompts": {"q": "Ask: "}, "default_prompt_name": "q"}
IN_PARTS = "{% for m in messages %}<s>{{ m.role }}:{{ m.content[0].text }}{% endfor %}</s>{{ tail }}"


def embed(folder, body, route="/invocations", **options):
    return ask(load_task(folder, **options), body, route)


def assert_equals_the_library(folder):
    reference = SentenceTransformer(str(folder), device="cpu")
    expected = reference.encode(TEXTS, batch_size=1, normalize_embeddings=True)
    np.testing.assert_allclose(embed(folder, {"inputs": TEXTS})[1], expected, atol=2e-5)


def saved(folder, first, *others, **options):
    SentenceTransformer(modules=[first, *others], device="cpu", **options).save(str(folder), create_model_card=False)
    return folder


def edit(file, **values):
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return str(save_bert(tmp_path_factory.mktemp("bert"), "BertModel"))


@pytest.fixture
def plain(bert, tmp_path):
    return saved(tmp_path, modules.Transformer(bert, max_seq_length=12), modules.Pooling(16), modules.Dense(16, 4))


@pytest.mark.parametrize("pooling", ["cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken", ("max", "cls")])
@pytest.mark.parametrize("include_prompt", [True, False])
def test_each_pooling_with_and_without_the_prompt(bert, tmp_path, pooling, include_prompt):
    pool = modules.Pooling(16, pooling, include_prompt=include_prompt)
    dense = modules.Dense(pool.get_embedding_dimension(), 4)
    assert_equals_the_library(saved(tmp_path, modules.Transformer(bert, max_seq_length=12), pool, dense, **PROMPT))


def test_a_chain_of_modules_with_residuals_and_fewer_dimensions(bert, tmp_path):
    on_tokens = modules.Dense(16, 16, module_input_name="token_embeddings", use_residual=True)
    dense = modules.Dense(16, 8, bias=False, activation_function=torch.nn.PReLU(init=0.7), use_residual=True)
    chain = [on_tokens, modules.Pooling(16), modules.Normalize(), modules.Dropout(), dense, modules.Normalize()]
    assert_equals_the_library(saved(tmp_path, modules.Transformer(bert, max_seq_length=12), *chain, truncate_dim=5))


@pytest.mark.parametrize(
    "values",
    [
        {"do_lower_case": True},
        {"max_seq_length": 7},
        {"tokenizer_args": {"truncation_side": "left", "model_max_length": 9}},
        {"processing_kwargs": {"text": {"max_length": 6, "add_special_tokens": False}}},
        {"query_length": 4, "unpad_inputs": False},
    ],
    ids=str,
)
def test_the_transformers_own_settings(plain, values):
    edit(plain / "sentence_bert_config.json", **values)
    assert_equals_the_library(plain)


def test_a_config_under_an_older_name(plain):
    edit((plain / "sentence_bert_config.json").rename(plain / "sentence_distilbert_config.json"), max_seq_length=5)
    assert_equals_the_library(plain)


@pytest.mark.parametrize("form", ["text", "chat", "chat without its end", "chat in parts", "no modules.json"])
def test_a_decoder_with_last_token_pooling(tmp_path, form):
    folder = save_model(tmp_path / "llama")
    if form == "chat in parts":
        (folder / "chat_template.jinja").write_text(IN_PARTS)
    if form != "no modules.json":
        template = {"add_generation_prompt": True, "tail": "!", "restore_suffix": form != "chat without its end"}
        first = modules.Transformer(str(folder), max_seq_length=60, processing_kwargs={"chat_template": template})
        if form == "text":
            del first.modality_config["message"]
        folder = saved(tmp_path / "saved", first, modules.Pooling(72, "lasttoken"), **PROMPT)
    edit(folder / "tokenizer_config.json", pad_token="</s>")
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS, batch_size=1, normalize_embeddings=True)
    np.testing.assert_allclose(embed(folder, {"inputs": TEXTS}, task="embed")[1], expected, atol=2e-5)


@pytest.mark.parametrize(
    ("file", "values", "named"),
    [
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "transformer_task"),
        ("sentence_bert_config.json", {"config_args": {"num_hidden_layers": 0}}, "config_args.num_hidden_layers"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"padding": "max_length"}}}, "text.padding"),
        ("sentence_bert_config.json", {"modality_config": {"text": {"method": "encode"}}}, "text.method"),
        ("sentence_bert_config.json", {"from_the_future": 1}, "from_the_future"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "model_type"),
        ("2_Dense/config.json", {"activation_function": "own.Swish"}, "activation_function"),
    ],
)
def test_a_setting_that_cannot_be_honoured_stops_the_load_by_its_name(plain, file, values, named):
    edit(plain / file, **values)
    with pytest.raises(ConfigError, match=named):
        embed(plain, {})


def test_a_module_of_the_models_own_is_not_taken_for_the_librarys(plain):
    (plain / "modules.json").write_text(json.dumps([{"type": "custom_st.Transformer", "path": ""}]))
    with pytest.raises(ConfigError, match=r"custom_st\.Transformer"):
        embed(plain, {})


@pytest.mark.parametrize("text", ["word " * 11, "word " * 100_000, " " * 600_000 + "word", [5] * 13])
def test_openais_route_refuses_a_long_input(plain, text):
    status, answer = embed(plain, {"input": ["fits", text]}, "/v1/embeddings")
    assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate_prompt_tokens": -1}, "a b c d e f g h i j"),
        ({"truncate": True}, "a b c d e f g h i j"),
        ({"truncate_prompt_tokens": 4}, "a b"),
        ({"truncate_prompt_tokens": 4, "truncation_side": "left"}, "k l"),
    ],
)
def test_openais_route_truncates_when_asked(plain, fields, kept):
    cut = embed(plain, {"input": "a b c d e f g h i j k l", **fields}, "/v1/embeddings")
    assert cut == embed(plain, {"input": kept}, "/v1/embeddings")
