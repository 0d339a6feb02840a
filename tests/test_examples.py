"""Each directory in examples/, beside the library whose answers it should give."""

import re
from functools import partial

import pytest
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, pipeline

from harness import ROOT, TEXT, Server, assert_refused, at_once, model_dir, strict_json, user

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BRIDGE = "Translate to German: The old bridge is closed today."
OF_TRANSFORMERS = "WARN  flan-t5: The tied weights mapping"
TESTED_ELSEWHERE = ("smollm2", "backends", "retrieval")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("tasks")
    model_dir(root / "classifier", f"option.model_id={CLASSIFIER}", "batch_size=3", "max_batch_delay=240000")
    examples = [each for each in sorted((ROOT / "examples").iterdir()) if each.name not in TESTED_ELSEWHERE]
    with Server([*examples, "-s", root]) as server:
        yield server.ready()
        assert "WARN " not in re.sub(OF_TRANSFORMERS, "", server.log)
        assert server.metric("worker_restarts_total") == 0


def lines(response):
    assert response.status_code == 200, response.text
    return list(map(strict_json, response.content.splitlines()))


def test_the_custom_handler(server):
    answers = at_once(*(partial(server.json, "/predictions/handler", inputs=each) for each in ("Lovely!", "Awful.")))
    assert answers == [{"mood": "positive", "sure": True}, {"mood": "negative", "sure": True}]


def test_the_streaming_handler_gives_each_prompt_the_engines_text(server, smol):
    prompts = ["🦒 森 🦒 森 🦒 森", "The capital of France is"]
    steps = lines(server.post("/predictions/streaming", inputs=prompts, parameters={"max_new_tokens": 8}))
    texts = ["".join(column) for column in zip(*(each["outputs"] for each in steps), strict=True)]
    assert texts == [smol.text(each, max_tokens=8) for each in prompts]
    assert (len(steps), texts[0].replace("\ufffd", "").isascii()) == (8, False)


def test_the_formatters_output_is_the_body_streamed_or_not(server):
    whole = server.json("/predictions/formatters", question="Name a river.")
    parts = lines(server.post("/predictions/formatters", question="Name a river.", stream=True))
    assert whole == {"reply": "".join(each.pop("reply") for each in parts)}
    assert (len(parts) > 3, any(parts), "river" in whole["reply"].lower()) == (True, False, True)
    assert_refused(server.post("/predictions/formatters", messages=user("a")), "input formatter", "question")


def t5_text(prompt):
    tokenizer, model = (kind.from_pretrained("google/flan-t5-small") for kind in (AutoTokenizer, AutoModelForSeq2SeqLM))
    token_ids = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=255)[0]
    return tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def test_flan_t5s_stream_joins_to_its_whole_text_which_is_that_of_transformers(server):
    expected = t5_text(BRIDGE)
    assert server.json("/predictions/flan-t5", inputs=BRIDGE) == [{"generated_text": expected}]
    tokens = lines(server.post("/predictions/flan-t5", inputs=BRIDGE, stream=True))
    assert ("".join(each["token"]["text"] for each in tokens), expected.count(" ") > 3) == (expected, True)
    assert server.streamed_text(BRIDGE, model="flan-t5", max_tokens=50) == expected
    first = server.streamed_text(BRIDGE, model="flan_t5", max_tokens=1)
    assert (first, expected.startswith(first)) == (tokens[0]["token"]["text"], True)
    assert_refused(server.post(TEXT, model="flan-t5", prompt="a", echo=True, logprobs=1), "log-probabilities")


def test_flan_t5_takes_text_csv_and_fastertransformers_parameters(server):
    def post(content, content_type):
        return server.http.post("/predictions/flan-t5", content=content, headers={"content-type": content_type})

    whole = server.json("/predictions/flan-t5", inputs=BRIDGE)
    assert (post(BRIDGE, "text/plain").json(), post(f"inputs\n{BRIDGE}\n{BRIDGE}", "text/csv").json()) == (
        whole,
        whole * 2,
    )
    assert_refused(post("inputs\na, b", "text/csv"), "quotes", status=424)
    (short,) = server.json("/predictions/flan-t5", inputs=BRIDGE, parameters={"max_seq_len": 3})
    assert 0 < len(short["generated_text"].split()) <= 2
    assert_refused(
        server.post("/predictions/flan-t5", inputs=BRIDGE, parameters={"beam_width": 4}), "beam_width", status=424
    )


def test_of_four_requests_to_flan_t5_only_the_malformed_one_is_refused(server):
    prompts = [
        BRIDGE,
        "What is the capital of France?",
        "Summarize: " + "The river rose, and the town was flooded. " * 9,
    ]
    calls = [partial(server.post, "/predictions/flan-t5", inputs=each) for each in prompts]
    *answers, bad = at_once(*calls, partial(server.http.post, "/predictions/flan-t5", content='{"inputs": '))
    assert [each.json() for each in answers] == [[{"generated_text": t5_text(each)}] for each in prompts]
    assert_refused(bad, "not valid JSON", status=424)


def test_in_a_batch_of_classifications_one_that_the_model_rejects_fails_alone(server):
    inputs = ["Lovely!", ["Awful.", "A rather longer and kinder text."], "Too long. " * 600]
    one, two, bad = at_once(*(partial(server.post, "/predictions/classifier", inputs=each) for each in inputs))
    for response, expected in zip(
        (one, two), map(pipeline("text-classification", CLASSIFIER), inputs[:2]), strict=True
    ):
        assert response.json() == [each | {"score": pytest.approx(each["score"], abs=1e-5)} for each in expected]
    assert (bad.status_code, "exceed context limit 512" in bad.text) == (424, True)


def test_the_embeddings_example(server):
    assert len(server.json("/v1/embeddings", input="A river.")["data"][0]["embedding"]) == 384
