"""Faults that users have met in other servers: in streaming, stopping, sampling, context limits and templates."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from transformers import AutoTokenizer

from harness import CHAT, TEXT, assert_refused, user
from tiny_models import SMOLLM2, reference_model

GIRAFFES = "🦒 森 🦒 森 🦒 森"
BOAT = "Name a colour for a boat."


@contextmanager
def unharmed(server, model):
    """A stream that is open throughout ends with the text that it gives alone."""
    body = {"model": model, "prompt": "Once upon a time", "max_tokens": 60, "ignore_eos": True, "temperature": 0}
    with server.openai.completions.create(model=model, prompt="", stream=True, extra_body=body) as stream:
        first = next(stream)
        yield
        assert "".join(chunk.choices[0].text for chunk in (first, *stream)) == server.text(**body)
    assert server.metric("worker_restarts_total") == 0


def together(*calls):
    with ThreadPoolExecutor(len(calls)) as threads:
        return list(threads.map(lambda call: call(), calls))


def test_characters_spread_over_tokens_stay_whole(smol):
    texts = [smol.text(GIRAFFES, max_tokens=limit) for limit in range(1, 9)]
    assert [smol.streamed_text(GIRAFFES, max_tokens=limit) for limit in range(1, 9)] == texts
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    inputs = tokenizer(GIRAFFES, return_tensors="pt")
    token_ids = reference_model(SMOLLM2).generate(**inputs, do_sample=False, max_new_tokens=8)[0, -8:]
    assert texts == [tokenizer.decode(token_ids[:limit]) for limit in range(1, 9)]
    assert any(text.endswith("\ufffd") for text in texts)  # Cut short by the limit, so the test has split characters.
    wild = {"temperature": 2, "seed": 0, "max_tokens": 200, "ignore_eos": True}
    assert smol.streamed_text(GIRAFFES, **wild) == smol.text(GIRAFFES, **wild)


@pytest.mark.parametrize("model", ["pieces", "gpt2"])
@pytest.mark.parametrize("length", [1, 40])
def test_chunks_join_to_the_text_with_its_spaces_and_its_first_token(zoo, model, length):
    options = {"model": model, "max_tokens": length, "temperature": 1, "seed": 3, "ignore_eos": True}
    # Leaves the random model the pieces that start with a space, and a few that do not.
    options |= {"logit_bias": dict.fromkeys(map(str, range(259)), -100)} if model == "pieces" else {}
    prompt = "Translate to German: The old bridge is closed today."
    choice = zoo.json(TEXT, prompt=prompt, logprobs=0, **options)["choices"][0]
    assert zoo.streamed_text(prompt, **options) == choice["text"] == "".join(choice["logprobs"]["tokens"]) != ""
    assert length == 1 or choice["text"].count(" ") > 5


@pytest.mark.parametrize(("stop", "expected"), [("five, six", " four, "), ("iv", " four, f")])
def test_a_stop_string_matches_on_text_and_never_reaches_the_client(smol, stop, expected):
    choices = [each["choices"][0] for each in smol.events(TEXT, prompt="one, two, three,", temperature=0, stop=stop)]
    assert ("".join(each["text"] for each in choices), choices[-1]["finish_reason"]) == (expected, "stop")


@pytest.mark.parametrize(("route", "body"), [(TEXT, {"prompt": "Hi"}), (CHAT, {"messages": user("Hi")})])
@pytest.mark.parametrize(("reason", "ending"), [("stop", {"logit_bias": {"2": 100}}), ("length", {"ignore_eos": True})])
def test_a_stream_ends_with_one_reason_then_usage_then_done(smol, route, body, reason, ending):
    body = {**body, **ending, "temperature": 0, "max_tokens": 5, "min_tokens": 2}
    *chunks, last = smol.events(route, stream_options={"include_usage": True}, **body)
    assert [each["choices"][0]["finish_reason"] for each in chunks] == [None] * (len(chunks) - 1) + [reason]
    assert {(each["id"], each["created"], each["usage"]) for each in chunks} == {(last["id"], last["created"], None)}
    assert (last["choices"], last["usage"]) == ([], smol.json(route, **body)["usage"])


def test_every_end_token_of_the_generation_config_counts(zoo):
    choice = zoo.json(TEXT, model="short", prompt="The capital of France is", temperature=0)["choices"][0]
    assert (choice["text"], choice["finish_reason"]) == (" Paris", "stop")  # Token 30 is the full stop.


@pytest.mark.parametrize(("server", "model"), [("smol", "float32"), ("zoo", "short")])
def test_the_ends_of_the_legal_ranges_work_and_values_past_them_are_refused(server, model, request):
    server = request.getfixturevalue(server)
    greedy = server.text(BOAT, model=model)
    for options in ({"temperature": 1e-4}, {"temperature": 1e-30}, {"top_p": 0}, {"top_p": 1e-4}):
        assert server.text(BOAT, model=model, **{"temperature": 1, **options}) == greedy
    sampled = {"model": model, "temperature": 1, "seed": 1}
    assert server.text(BOAT, top_p=1, **sampled) == server.text(BOAT, **sampled)
    for name in ("temperature", "top_p"):
        for value in (-0.1, float("nan"), float("inf")):
            assert_refused(server.post(TEXT, model=model, prompt=BOAT, **{name: value}), name)


@pytest.mark.parametrize(("server", "model"), [("smol", "float32"), ("zoo", "int8")])
@pytest.mark.parametrize("temperature", [0, 0.8])
def test_an_answer_has_the_same_bits_alone_and_in_company(server, model, temperature, request):
    server = request.getfixturevalue(server)

    def ask(prompt=BOAT):
        options = {"temperature": temperature, "seed": 11, "max_tokens": 40, "logprobs": 2, "ignore_eos": True}
        return server.json(TEXT, model=model, prompt=prompt, **options)["choices"]

    others = [lambda n=n: ask("Count with me. " * n) for n in range(1, 8)]
    assert together(*others, ask)[-1] == ask()


def test_a_small_cache_preempts_and_the_prefix_cache_is_used(zoo):
    body = {"model": "int8", "prompt": "Count with me. " * 10, "max_tokens": 70, "seed": 1, "ignore_eos": True}
    assert zoo.json(TEXT, n=4, **body)["choices"][0] == zoo.json(TEXT, **body)["choices"][0]
    assert zoo.metric("preemptions_total", model="int8") > 0
    assert zoo.metric("cached_tokens_total", model="int8") >= 32


@pytest.mark.parametrize(("server", "model"), [("smol", "float32"), ("zoo", "gpt2")])
def test_one_requests_penalty_leaves_its_neighbour_alone(server, model, request):
    server = request.getfixturevalue(server)
    calls = (
        lambda: server.text("Tell me a story. " * 8, model=model, frequency_penalty=1.5, max_tokens=50),
        lambda: server.text("one, two,", model=model),
    )
    assert together(*calls) == [call() for call in calls]


def test_top_logprobs_are_finite_and_each_tokens_own(smol):
    body = {
        "messages": user(BOAT),
        "temperature": 0.01,
        "top_p": 0.2,
        "seed": 1,
        "max_tokens": 8,
        "logprobs": True,
        "top_logprobs": 5,
    }
    whole = smol.json(CHAT, **body)["choices"][0]["logprobs"]["content"]
    assert [
        entry for each in smol.events(CHAT, **body)[1:] for entry in each["choices"][0]["logprobs"]["content"]
    ] == whole
    assert [(len(each["top_logprobs"]), each["top_logprobs"][0]["token"]) for each in whole] == [
        (5, each["token"]) for each in whole
    ]


@pytest.mark.parametrize(("server", "model"), [("smol", "float32"), ("zoo", "gpt2")])
def test_bad_values_and_empty_prompts_harm_nobody(server, model, request):
    server = request.getfixturevalue(server)
    with unharmed(server, model):
        for bias in ({"cat": 4}, {"70000": 4}):
            assert_refused(server.post(TEXT, model=model, prompt="a", logit_bias=bias), "logit_bias")
        for prompt in ("", [""], [], [[]], [70000]):
            assert_refused(server.post(TEXT, model=model, prompt=prompt), "prompt")
        assert_refused(server.post(CHAT, model=model, messages=[]), "messages")
        sampled = {"model": model, "temperature": 1, "seed": 1}
        assert server.text("a", top_k=1_000_000, **sampled) == server.text("a", **sampled)


@pytest.mark.parametrize("stream", [True, False])
def test_an_overlong_prompt_is_refused_not_cut(zoo, stream):
    with unharmed(zoo, "short"):
        for text in (" word" * 300, " word" * 800_000):
            assert_refused(zoo.post(TEXT, model="short", prompt=text, stream=stream), "prompt", "128")
            assert_refused(zoo.post(CHAT, model="short", messages=user(text), stream=stream), "messages", "128")
            assert_refused(zoo.post("/predictions/short", inputs=text, stream=stream), "inputs", "128", status=424)


def test_the_context_can_be_filled_exactly_and_the_refusal_gives_the_true_numbers(zoo):
    body = {"model": "short", "prompt": list(range(100, 110)), "ignore_eos": True}
    assert zoo.json(TEXT, max_tokens=118, **body)["usage"]["total_tokens"] == 128
    response = zoo.post(TEXT, max_tokens=119, **body)
    assert_refused(response, "128", "10 ", "119")
    assert response.json()["error"]["code"] == "context_length_exceeded"


def test_a_chat_with_no_limit_runs_to_the_end_of_the_context(zoo):
    answer = zoo.json(
        CHAT, model="short", messages=user("Describe every month of the year at length."), ignore_eos=True
    )
    assert (answer["usage"]["total_tokens"], answer["choices"][0]["finish_reason"]) == (128, "length")


def chat(server, model, messages):
    """Log-probabilities that are the same bits show that the prompts were the same."""
    answer = server.json(CHAT, model=model, messages=messages, temperature=0, max_tokens=1, logprobs=True)
    return answer["usage"]["prompt_tokens"], answer["choices"][0]["logprobs"]["content"][0]["logprob"]


def test_a_chat_prompt_has_one_start_token(zoo, tiny_dir):
    token_ids = AutoTokenizer.from_pretrained(tiny_dir).apply_chat_template(
        user("Hi"), add_generation_prompt=True, return_dict=False
    )
    by_ids = zoo.json(TEXT, model="tiny", prompt=token_ids, temperature=0, max_tokens=1, logprobs=0)["choices"][0]
    assert chat(zoo, "tiny", user("Hi")) == (len(token_ids), by_ids["logprobs"]["token_logprobs"][0])


def test_system_text_is_folded_and_other_template_errors_are_quoted(zoo):
    with unharmed(zoo, "strict"):
        system = {"role": "system", "content": "Answer in French."}
        assert chat(zoo, "strict", [system, *user("Hello")]) == chat(zoo, "strict", user("Answer in French.\n\nHello"))
        assert_refused(zoo.post(CHAT, model="strict", messages=user("Taboo")), "Not that word")
    assert_refused(zoo.post(CHAT, model="gpt2", messages=user("a")), "no chat template")


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant", "tool"])
def test_text_parts_are_joined_and_other_parts_refused(zoo, role):
    def says(content):
        return [{"role": role, "content": content}, *user("Go")]

    one, two = ({"type": "text", "text": each} for each in ("Name a river.", "Or two."))
    assert chat(zoo, "tiny", says([one])) == chat(zoo, "tiny", says("Name a river."))
    assert chat(zoo, "tiny", says([one, two])) == chat(zoo, "tiny", says("Name a river.\nOr two."))
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    if role == "tool":  # It becomes a note.
        assert chat(zoo, "tiny", says([one, image]))[0] > chat(zoo, "tiny", says([one]))[0]
    else:
        assert_refused(zoo.post(CHAT, model="tiny", messages=says([one, image])), "takes only text")
