"""Encoders, and decoders that embed or rerank, equal `transformers` and sentence-transformers on each backend."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder

from driving import ask, load_task, random_ids
from headrace.contracts.errors import ConfigError
from headrace.engine.encoding import Tokens
from tiny_models import ENCODERS, byte_tokenizer, change_config, save_bert, save_encoder, save_model

ROWS = [random_ids(length, length) for length in (1, 2, 33, 70, 5, 120)] + [[5, 1, 1, 9, 1]]  # 1 is padding.
QUERY, DOCUMENTS = "Where is the mill?", ["By the river.", "", "A </s> text that is far too long. " * 40, "Mills!"]
PAIR_TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}</s>"
    "{% if add_generation_prompt %}Relevant?{% endif %}"
)


def states_of(model, rows=ROWS):
    return model.task.engine.encode([*map(Tokens, rows)], lambda _, states: states, wants_all_states=True)


@torch.no_grad()
def reference(folder, kind, rows=ROWS):
    model = getattr(transformers, kind).from_pretrained(folder, attn_implementation="eager")
    return [model(torch.tensor([row]))[0][0].numpy() for row in rows]


def scores(model, documents=DOCUMENTS, **fields):
    status, answer = ask(model, {"text_1": QUERY, "text_2": documents, "truncate": True, **fields}, "/score")
    assert status == 200, answer
    return [entry["score"] for entry in answer["data"]]


@pytest.mark.parametrize("family", ENCODERS)
@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_hidden_states_and_class_logits_equal_transformers(tmp_path, family, engine):
    base = save_encoder(tmp_path / "base", family, "AutoModel")
    model = load_task(base, engine=engine, max_rolling_batch_prefill_tokens=64)
    for actual, expected in zip(states_of(model), reference(base, "AutoModel"), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-4)
    folder = save_encoder(tmp_path / "classifier", family, kind := "AutoModelForSequenceClassification")
    task = load_task(folder, engine=engine, max_rolling_batch_prefill_tokens=64).task
    logits = task.run([task._without_padding(Tokens(row)) for row in ROWS], {})
    np.testing.assert_allclose(logits, reference(folder, kind), atol=2e-4)


@pytest.mark.parametrize("family", ["bert", "modernbert", "qwen3"])
@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_a_text_has_the_same_bits_alone_and_in_a_crowd(tmp_path, family, quantize):
    folder = save_encoder(tmp_path, family, "AutoModel")
    model = load_task(folder, quantize=quantize, num_cores=1, max_rolling_batch_prefill_tokens=40)
    alone = [states_of(model, [row])[0].tobytes() for row in ROWS]
    busy = load_task(folder, quantize=quantize, num_cores=3)
    with ThreadPoolExecutor(4) as threads:
        crowds = [*threads.map(partial(states_of, busy), [ROWS * 9] * 4)]
    assert all([states.tobytes() for states in crowd] == alone * 9 for crowd in crowds)


def test_a_step_that_fails_leaves_the_engine_whole(tmp_path, monkeypatch):
    model = load_task(save_encoder(tmp_path, "bert", "AutoModel"))
    before = ask(model, {"inputs": ["a", "b"]})
    with monkeypatch.context() as patch:
        patch.setattr(model.task.engine.runner, "run", lambda batch: 1 / 0)
        assert ask(model, {"inputs": ["a"] * 99})[0] == 424
    assert ask(model, {"inputs": ["a", "b"]}) == before


def test_a_text_that_fails_a_step_fails_no_other_call(tmp_path, monkeypatch):
    model = load_task(save_encoder(tmp_path, "bert", "AutoModel"))
    runner, expected, failures = model.task.engine.runner, states_of(model)[3], []

    def run(batch, run=runner.run):
        failures.extend(len(batch) for chunk in batch if chunk.token_ids == [7, 7])
        return 1 / 0 if any(chunk.token_ids == [7, 7] for chunk in batch) else run(batch)

    def intrude():
        monkeypatch.setattr("headrace.engine.encoding.checkpoint", lambda: None)
        with pytest.raises(ZeroDivisionError):
            states_of(model, [[7, 7]])

    monkeypatch.setattr(runner, "run", run)
    monkeypatch.setattr("headrace.engine.encoding.checkpoint", intrude)
    assert states_of(model, ROWS[3:4])[0].tobytes() == expected.tobytes()
    assert failures == [2, 1]


@pytest.mark.parametrize("family", ["bart", "gpt2"])
def test_classifiers_that_need_an_end_token_or_cannot_pad_equal_the_pipeline(tmp_path, family):
    shape = {"vocab_size": 258, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "eos_token_id": 1}
    own = {"decoder_layers": 1, "pad_token_id": 2, "decoder_start_token_id": 1} if family == "bart" else {}
    config = transformers.AutoConfig.for_model(family, **shape, **own, bos_token_id=0)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    texts = ["ab</s>", "cd</s>"]
    expected = [own["score"] for own in transformers.pipeline("text-classification", str(tmp_path))(texts)]
    assert [own["score"] for own in ask(load_task(tmp_path), {"inputs": texts})[1]] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("engine", ["native", "transformers"])
def test_robertas_reserved_positions_are_not_counted(tmp_path, engine):
    model = load_task(save_encoder(tmp_path, "roberta", "AutoModel"), engine=engine)
    assert ask(model, {"input": "a" * 999, "truncate": True}, "/v1/embeddings")[1]["usage"]["total_tokens"] == 254


@pytest.mark.parametrize("engine", ["native", "transformers"])
@pytest.mark.parametrize("is_saved", [False, True])
def test_pairs_equal_a_cross_encoders(tmp_path, engine, is_saved):
    folder = save_bert(tmp_path / "bert", "BertForSequenceClassification", num_labels=1, max_position_embeddings=64)
    library = CrossEncoder(str(folder), device="cpu")
    if is_saved:
        library.save(str(folder := tmp_path / "saved"))
    documents = [text for text in DOCUMENTS if text]  # For an empty one the library leaves out a separator.
    expected = library.predict([(QUERY, text) for text in documents])
    np.testing.assert_allclose(scores(load_task(folder, engine=engine), documents), expected, atol=1e-4)


def test_a_reranker_refuses_other_bodies_as_djl_does(tmp_path):
    model = load_task(save_bert(tmp_path, "BertForSequenceClassification", num_labels=1), reranking="true")
    answers = [ask(model, body) for body in ({"query": "a"}, b"{")]
    assert [(status, error["type"]) for status, error in answers] == [(400, "TranslateException")] * 2


@pytest.mark.parametrize("engine", ["native", "transformers"])
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_language_model_reranks_by_yes_and_no(tmp_path, engine, is_tied):
    folder = save_model(tmp_path / "qwen", "qwen3", tie_word_embeddings=is_tied)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, pad_token="</s>", chat_template=PAIR_TEMPLATE)
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save_pretrained(folder)
    library = CrossEncoder(str(folder), device="cpu", max_length=100, prompts={"q": "Judge"}, default_prompt_name="q")
    library.save(str(saved := tmp_path / "saved"))
    model, documents = load_task(saved, engine=engine), [text.replace("</s>", "") for text in DOCUMENTS]
    for instruction in (None, "Is it about water?"):
        expected = library.predict([(QUERY, text) for text in documents], prompt=instruction, batch_size=1)
        np.testing.assert_allclose(scores(model, documents, instruction=instruction), expected, atol=2e-4)
    plain = load_task(folder, task="rerank", engine=engine)
    np.testing.assert_allclose(scores(plain, ["Mills!"], instruction="Judge"), scores(model, ["Mills!"]), atol=1e-6)
    counts = [ask(plain, {"query": "", "documents": [text]}, "/rerank")[1]["usage"] for text in ("</s>", "abcd")]
    assert counts[0] == counts[1]  # A document's text is never a control token.


def test_a_language_model_without_a_template_for_pairs_does_not_rerank(tmp_path):
    (save_model(tmp_path) / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with pytest.raises(ConfigError, match=r"option\.chat_template.*query and document"):
        load_task(tmp_path, task="rerank")


@pytest.mark.parametrize("change", [{"position_embedding_type": "relative_key"}, {"hidden_act": "relu"}])
def test_an_encoder_that_native_would_get_wrong_runs_on_transformers(tmp_path, change):
    change_config(save_bert(tmp_path, "BertModel"), **change)
    assert load_task(tmp_path).task.uses_own_threads
    with pytest.raises(ConfigError, match="the native backend does not run"):
        load_task(tmp_path, engine="native")


def test_a_named_prompt_goes_before_the_text_on_each_route(tmp_path):
    from sentence_transformers import SentenceTransformer

    library = SentenceTransformer(str(save_bert(tmp_path / "bert", "BertModel")), prompts={"query": "Ask: "})
    library.save(str(tmp_path / "saved"), create_model_card=False)
    model, expected = load_task(tmp_path / "saved"), library.encode("a", prompt_name="query", normalize_embeddings=True)
    answers = [
        ask(model, {"inputs": "a", "prompt_name": "query"}, "/embed")[1][0],
        ask(model, {"inputs": "a", "prompt_name": "query"})[1],
        ask(model, {"inputs": "a", "parameters": {"prompt_name": "query"}})[1],
        ask(model, {"input": "a", "prompt_name": "query"}, "/v1/embeddings")[1]["data"][0]["embedding"],
    ]
    np.testing.assert_allclose(answers, [expected] * 4, atol=2e-5)
    status, error = ask(model, {"inputs": "a", "prompt_name": "other"}, "/embed")
    assert (status, "query" in json.dumps(error)) == (422, True)
