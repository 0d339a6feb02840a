"""TGI's routes through its two clients, and its launcher's flags."""

import asyncio
import json
import math

import pytest
import text_generation
from huggingface_hub import InferenceClient
from huggingface_hub.errors import OverloadedError, ValidationError
from text_generation.types import Grammar

from harness import CHAT, TEXT, Server, assert_refused, at_once, model_dir, saying, user, wait_until

PROMPT = "The capital of France is"
KEY = "s3cret"
FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


@pytest.fixture(scope="module")
def client(smol):
    return text_generation.Client(smol.url, timeout=240)


@pytest.fixture(scope="module")
def launched(tiny_dir):
    """In float16, which the native backend does not compute in."""
    flags = f"""--model-id {tiny_dir} --dtype float16 --max-input-tokens=1024 --max-total-tokens 2048 --json-output
        --max-concurrent-requests 2 --hostname 127.0.0.1 --cors-allow-origin https://a.example --speculate 2
        --kv-cache-dtype fp8_e5m2 --weights-cache-override /none
        --cors-allow-origin https://b.example --disable-custom-kernels -o option.engine=transformers"""
    variables = {"API_KEY": KEY, "MAX_BEST_OF": 3, "MAX_TOTAL_TOKENS": 99, "LOG_LEVEL": "info,router=debug"}
    with Server(flags.split(), variables=variables) as server:
        server.ready().http.headers["authorization"] = f"Bearer {KEY}"
        yield server


def test_generate_gives_the_text_and_tokens_of_the_other_dialects(smol, client):
    answer = client.generate(PROMPT, max_new_tokens=6, decoder_input_details=True, top_n_tokens=2)
    expected = smol.json(TEXT, prompt=PROMPT, max_tokens=6, temperature=0, logprobs=0, echo=True)["choices"][0]
    details = answer.details
    assert PROMPT + answer.generated_text == expected["text"]
    assert (details.finish_reason, details.generated_tokens, details.seed) == ("length", 6, None)
    assert [each.logprob for each in details.prefill + details.tokens] == expected["logprobs"]["token_logprobs"]
    assert [[top.id for top in each][:1] for each in details.top_tokens] == [[each.id] for each in details.tokens]


def test_a_stream_ends_with_the_whole_text_and_keeps_its_stop(smol, client):
    events = list(client.generate_stream(PROMPT, stop_sequences=["."], top_n_tokens=2))
    assert "".join(each.token.text for each in events) == events[-1].generated_text == " Paris."
    assert (events[-1].details.finish_reason, events[0].details, len(events[0].top_tokens)) == (
        "stop_sequence",
        None,
        2,
    )

    async def asynchronously():
        other = text_generation.AsyncClient(smol.url, timeout=240)
        return [each.token.text async for each in other.generate_stream(PROMPT, stop_sequences=["."])]

    assert asyncio.run(asynchronously()) == [each.token.text for each in events]


def test_best_of_gives_the_likeliest_sample_and_lists_the_others(client):
    details = client.generate(PROMPT, do_sample=True, best_of=3, max_new_tokens=5).details
    means = [sum(t.logprob for t in each.tokens) / len(each.tokens) for each in (details, *details.best_of_sequences)]
    assert (len(means), means[0]) == (3, max(means))


def test_the_reported_seed_gives_the_same_sample_again(client):
    first = client.generate(PROMPT, temperature=1.5, max_new_tokens=8)
    assert client.generate(PROMPT, temperature=1.5, max_new_tokens=8, seed=first.details.seed) == first


def test_truncate_keeps_the_end_and_the_full_text_has_all(client):
    answer = client.generate("Well. " + PROMPT, truncate=2, return_full_text=True, decoder_input_details=True)
    assert [each.text for each in answer.details.prefill] == [" France", " is"]
    assert answer.generated_text.startswith("Well. " + PROMPT)


def test_a_grammar_and_a_watermark_act(client):
    assert client.generate(PROMPT, grammar=Grammar(type="regex", value=r"\d{3}")).generated_text.isdecimal()
    assert json.loads(client.generate(PROMPT, grammar=Grammar(type="json", value=FLAG)).generated_text).keys() == {"ok"}
    assert client.generate(PROMPT, watermark=True).generated_text != client.generate(PROMPT).generated_text


def test_tgis_client_chats_and_gets_its_own_errors(client):
    assert (
        "Paris"
        in client.chat(user("What is the capital of France?"), max_tokens=20, temperature=0).choices[0].message.content
    )
    for call in (client.generate, lambda *given, **more: list(client.generate_stream(*given, **more))):
        with pytest.raises(text_generation.errors.ValidationError, match="context limit"):
            call("a " * 9000)


def test_the_hubs_client(smol):
    hub = InferenceClient(smol.url, provider="hf-inference")  # It asks for /info only under that name.
    assert hub.text_generation(PROMPT, stop=["."]) == PROMPT + " Paris."
    assert "".join(hub.text_generation(PROMPT, stop=["."], stream=True)) == " Paris."
    assert hub.text_generation(PROMPT, max_new_tokens=2, details=True).details.generated_tokens == 2
    wanted = {"type": "json_schema", "json_schema": {"name": "flag", "schema": FLAG}}
    chunks = hub.chat_completion(user("Is it?"), response_format=wanted, stream=True)
    assert json.loads("".join(each.choices[0].delta.content for each in chunks)).keys() == {"ok"}
    info = hub.get_endpoint_info()
    assert (hub.health_check(), info["model_id"], len(info["model_sha"])) == (
        True,
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        40,
    )
    assert info["max_input_tokens"] == info["max_total_tokens"] - 1
    with pytest.raises(ValidationError, match="top_n_tokens"):
        hub.text_generation(PROMPT, top_n_tokens=99)


def test_generate_answers_with_one_object_and_tgis_headers(smol):
    response = smol.post("/generate", inputs=PROMPT, parameters={"max_new_tokens": 1}, stream=True)
    assert response.json() == {"generated_text": " Paris"}
    headers = {name.removeprefix("x-"): value for name, value in response.headers.items()}
    assert [headers[name] for name in ("prompt-tokens", "generated-tokens", "compute-characters")] == ["5", "1", "24"]
    parts = sum(int(headers[f"{name}-time"]) for name in ("validation", "queue", "inference"))
    assert 0 <= int(headers["total-time"]) - parts <= 3


@pytest.mark.parametrize(
    ("parameters", "word"),
    [
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"best_of": 2}, "best_of"),
        ({"best_of": 2, "do_sample": True, "seed": 1}, "best_of"),
        ({"grammar": {"type": "regex", "value": "(["}}, "grammar"),
        ({"adapter_id": "none"}, "no adapter"),
        ({"num_beams": 4}, "num_beams"),
    ],
)
def test_a_bad_parameter_is_named(smol, parameters, word):
    for route in ("/", "/generate", "/generate_stream"):
        response = smol.post(route, inputs=PROMPT, parameters=parameters)
        assert_refused(response, "Input validation error", word, status=422)
        assert response.json()["error_type"] == "validation"


def test_tokens_are_listed_with_their_places_in_bytes(smol):
    text = "Où est 🦒?"
    tokens = smol.json("/tokenize", inputs=text)
    assert [each["id"] for each in tokens] == smol.json("/tokenize", prompt=text)["tokens"]
    assert all(text.encode()[each["start"] : each["stop"]].decode() == each["text"] for each in tokens)
    assert (tokens[0]["start"], tokens[-1]["stop"]) == (0, len(text.encode()))
    chat = smol.json("/chat_tokenize", messages=user(text))
    assert text in chat["templated_text"]
    assert (
        len(chat["tokenize_response"]) == smol.json(CHAT, messages=user(text), max_tokens=1)["usage"]["prompt_tokens"]
    )


def test_flags_outrank_variables_and_the_log_is_json(launched):
    info = launched.http.get("/info").json()
    limits = ("input_tokens", "total_tokens", "best_of", "concurrent_requests")
    assert [info[f"max_{name}"] for name in limits] == [1024, 2048, 3, 2]
    assert_refused(launched.post("/invocations", inputs="a" * 1024), "1025", "1024", status=422)
    assert_refused(launched.post("/", inputs="a", parameters={"best_of": 4, "do_sample": True}), "to 3", status=422)
    lines = [json.loads(each) for each in launched.log.splitlines()]
    assert all(each.keys() == {"timestamp", "level", "message"} for each in lines if each["message"] != "Request")
    ignored = "ignored; only the native backend has that, and this is transformers"
    assert [each["message"] for each in lines if each["level"] == "WARN"] == [
        "Warning: --weights-cache-override has no effect in Headrace.",
        f"tiny: --speculate: option.speculate=2: {ignored}",
        f"tiny: --kv-cache-dtype: option.kv_cache_dtype=fp8_e5m2: {ignored}",
    ]


def test_a_temperature_near_zero_with_top_tokens_is_greedy_on_float16_logits(launched):
    common = {"repetition_penalty": 1.2, "max_new_tokens": 2000, "stop": ["<|endoftext|>"], "truncate": 1023}
    common |= {"return_full_text": True, "details": True}
    odd = {"best_of": 1, "temperature": 1e-6, "top_k": 50, "top_p": 0.95, "typical_p": 0.95, "do_sample": True}
    odd |= {"watermark": False, "seed": 42, "top_n_tokens": 1}

    def generate(inputs, **parameters):
        return launched.json("/generate", inputs=inputs, parameters=parameters)

    answer = generate("what is 1+1", **common, **odd)
    assert answer["generated_text"].startswith("what is 1+1")
    assert answer["generated_text"] == generate("what is 1+1", **common)["generated_text"]
    for token, (top,) in zip(answer["details"]["tokens"], answer["details"]["top_tokens"], strict=True):
        assert (top["id"], math.isfinite(top["logprob"])) == (token["id"], True)
    _, beside = at_once(lambda: generate("what is 1+1", **common, **odd), lambda: generate("b", max_new_tokens=10))
    assert beside == generate("b", max_new_tokens=10)


def test_a_request_past_the_concurrent_ones_is_overloaded(launched):
    launched.wait_until_idle()
    body = {"prompt": "a", "n": 64, "max_tokens": 2000, "ignore_eos": True}
    with launched.open_request(TEXT, **body), launched.open_request(TEXT, **body):
        wait_until(lambda: launched.metric("running_requests") == 2)
        with pytest.raises(OverloadedError):
            InferenceClient(launched.url, api_key=KEY).text_generation("a")
        assert launched.post("/invocations", inputs="a").json()["error_type"] == "overloaded"
        assert launched.post("/v1/messages").json()["error"]["type"] == "rate_limit_error"
    launched.wait_until_idle()


def test_the_key_guards_all_but_the_probes(launched):
    def status(method, route, **headers):
        return launched.http.request(
            method, route, json={"inputs": "a"}, headers={"authorization": "", **headers}
        ).status_code

    assert {status("GET", each) for each in ("/", "/health", "/ping", "/info", "/metrics", "/v2/health/ready")} == {200}
    guarded = ["POST /", "POST /tokenize", "GET /v1/models", "GET /invocations", "DELETE /models/tiny", "GET /models"]
    assert {status(*each.split(), authorization=key) for each in guarded for key in ("", f"Bearer {KEY}x")} == {401}
    assert status("POST", "/tokenize", **{"x-api-key": KEY}) == 200
    assert KEY not in launched.log


def test_only_listed_origins_are_allowed(launched):
    answers = [launched.http.options("/", headers={"origin": f"https://{each}.example"}).headers for each in "abc"]
    assert [each.get("access-control-allow-origin") for each in answers] == [
        "https://a.example",
        "https://b.example",
        None,
    ]
    assert "content-type" in answers[0]["access-control-allow-headers"]


def test_the_variables_are_left_to_the_handlers_of_a_djl_store(tmp_path):
    model_dir(tmp_path / "own", code=saying("mine"))
    with Server(["-s", tmp_path], variables={"API_KEY": "theirs", "MODEL_ID": "/none", "DTYPE": "odd"}) as server:
        assert server.ready().post("/invocations").text == "mine"
        assert "SERVING_API_KEY" in server.log
