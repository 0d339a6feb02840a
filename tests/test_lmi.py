"""DJL's rolling-batch schema."""

import pytest

from harness import CHAT, assert_refused, strict_json, user

PROMPT = "The capital of France is"


def generate(server, route="/invocations", inputs=PROMPT, **parameters):
    return server.json(route, inputs=inputs, parameters=parameters)


def test_the_default_is_thirty_greedy_tokens(smol):
    assert smol.json("/invocations", inputs="one, two,") == {"generated_text": smol.text("one, two,", max_tokens=30)}


def test_a_stream_is_a_line_for_each_token_with_the_text_in_the_last(smol):
    whole = generate(smol, max_new_tokens=5, details=True)
    response = smol.post("/invocations", inputs=PROMPT, stream=True, parameters={"max_new_tokens": 5, "details": True})
    assert (response.headers["content-type"], response.headers["transfer-encoding"]) == (
        "application/jsonlines",
        "chunked",
    )
    *tokens, last = whole["details"].pop("tokens")
    assert set(last) == {"id", "text", "log_prob"}
    assert whole["details"] == {"finish_reason": "length", "generated_tokens": 5, "inputs": PROMPT}
    assert list(map(strict_json, response.content.splitlines())) == [
        *({"token": each} for each in tokens),
        {"token": last, **whole},
    ]


def test_the_query_and_the_parameters_can_ask_for_a_stream_too(smol):
    expected = smol.post("/invocations", inputs=PROMPT, stream=True).content
    assert smol.post("/invocations?stream=true", inputs=PROMPT).content == expected
    assert smol.post("/invocations", inputs=PROMPT, parameters={"stream": True}).content == expected


def test_curls_default_content_type_and_a_byte_order_mark_are_read_as_json(smol):
    headers = {"content-type": "application/x-www-form-urlencoded"}
    response = smol.http.post("/invocations", content='\ufeff{"inputs": "100% of a=b&c"}', headers=headers)
    assert response.json() == generate(smol, inputs="100% of a=b&c")


def test_it_samples_only_when_asked(smol):
    greedy, sampled = generate(smol), generate(smol, temperature=1.5, seed=1)
    assert generate(smol, do_sample=False, temperature=1.5) == generate(smol, top_p=0.9) == greedy != sampled
    assert generate(smol, do_sample=True, temperature=1.5, seed=1) == sampled
    assert generate(smol, do_sample=True, seed=1) != greedy


@pytest.mark.parametrize("name", ["stop", "stop_sequences"])
def test_a_stop_string_is_removed_and_reported(smol, name):
    answer = generate(smol, inputs="one, two, three,", details=True, return_full_text=True, **{name: [" five"]})
    assert (answer["generated_text"], answer["details"]["finish_reason"]) == ("one, two, three, four,", "stop_sequence")


def test_the_end_token_is_marked_and_adds_no_text(smol):
    answer = generate(smol, details=True, logit_bias={"2": 100})
    (token,) = answer["details"]["tokens"]
    assert (answer["generated_text"], answer["details"]["finish_reason"], token["special_token"]) == (
        "",
        "eos_token",
        True,
    )


def test_details_can_hold_the_prefill_top_logprobs_and_other_samples(smol):
    details = generate(
        smol, max_new_tokens=3, do_sample=True, seed=2, best_of=3, top_n_tokens=2, decoder_input_details=True
    )["details"]
    assert "".join(each["text"] for each in details["prefill"]) == PROMPT
    assert [each["log_prob"] is None for each in details["prefill"]] == [True, False, False, False, False]
    assert [len(each) for each in details["top_tokens"]] == [2, 2, 2]
    totals = [sum(token["log_prob"] for token in each["tokens"]) for each in (details, *details["best_of_sequences"])]
    assert (len(totals), totals) == (3, sorted(totals, reverse=True))


def test_a_list_of_inputs_gets_a_list(smol):
    assert generate(smol, inputs=["A", "B"]) == [generate(smol, inputs="A"), generate(smol, inputs="B")]


def test_a_configured_formatter_wins_over_stream_and_the_requests_over_that(zoo):
    response = zoo.post("/predictions/pieces", inputs="a", parameters={"max_new_tokens": 2, "ignore_eos_token": True})
    assert [line[:15] for line in response.text.split("\n")] == ['data: {"token":', "", 'data: {"token":', "", ""]
    assert set(zoo.json("/predictions/pieces", inputs="a", stream=True, parameters={"output_formatter": "json"})) == {
        "generated_text"
    }


def test_tgi_compat_gives_tgis_shapes(zoo):
    (answer,) = generate(zoo, "/predictions/strict")
    assert set(answer["details"]["tokens"][0]) == {"id", "text", "logprob", "special"}
    for body in ({"inputs": "a"}, {"messages": user("a"), "max_tokens": 1}):
        assert zoo.post("/predictions/strict", stream=True, **body).headers["content-type"] == "text/event-stream"


@pytest.mark.parametrize(
    ("body", "word"),
    [
        ({}, "inputs"),
        ({"inputs": ""}, "inputs"),
        ({"inputs": []}, "inputs"),
        ({"inputs": 5}, "inputs"),
        ({"inputs": "a", "max_new_tokens": 2}, "inside `parameters`"),
        ({"inputs": "a", "parameters": {"max_new_tokens": 0}}, "max_new_tokens"),
        ({"inputs": "a", "parameters": {"num_beams": 4}}, "num_beams"),
        ({"inputs": "a", "parameters": {"n": 2}}, "`n`"),
    ],
)
def test_a_bad_request_is_424(smol, body, word):
    response = smol.post("/invocations", stream=True, **body)
    assert_refused(response, word, status=424)
    assert response.json()["code"] == 424


def test_among_several_models_a_request_names_one(zoo):
    body = {"prompt": "a", "max_tokens": 1}
    by_header = zoo.http.post("/invocations", json=body, headers={"model_name": "tiny"}).json()
    for answer in (
        by_header,
        zoo.json("/invocations?model_name=tiny", **body),
        zoo.json("/invocations", model="tiny", **body),
    ):
        assert answer["model"] == "tiny"
    assert zoo.post("/invocations", inputs="a").json()["type"] == "BadRequestException"
    unknown = zoo.post("/predictions/absent", inputs="a")
    assert (unknown.status_code, unknown.json()["type"]) == (404, "ModelNotFoundException")
    unknown = zoo.post(CHAT, model="absent", messages=user("a"))
    assert (unknown.status_code, unknown.json()["error"]["code"]) == (404, "model_not_found")
    assert "gpt2" in unknown.json()["error"]["message"]
