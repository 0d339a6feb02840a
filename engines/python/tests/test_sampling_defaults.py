"""A model's generation config gives the defaults of sampling, and no two samples of a request are the same."""

import json
import shutil

import pytest

import headrace
from driving import load, respond, settings_of, submit_of
from headrace.contracts.errors import ConfigError
from headrace.contracts.request import Sampling
from headrace.planning.check import examine
from headrace.planning.machine import share_out
from headrace.planning.sampling_defaults import read_sampling_defaults
from headrace.worker.services.built_in import load_model
from tiny_models import save_encoder_decoder

STORED = {"temperature": 0.6, "top_k": 1, "top_p": 0.9, "min_p": 0.1, "typical_p": 0.8, "repetition_penalty": 1.1}
USER = [{"role": "user", "content": "a"}]


@pytest.fixture(scope="module")
def folder(tiny_llama, tmp_path_factory):
    copy = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("models") / "recommending")
    (copy / "generation_config.json").write_text(json.dumps({"do_sample": True, "eos_token_id": 1, **STORED}))
    return copy


@pytest.fixture(scope="module")
def sampling_of(folder):
    jobs = load_model(folder, "m", settings_of(), share_out(settings_of()), None)
    return lambda route, body: jobs.parse(submit_of(body, route=route)).transcript.request.sampling


def bodies(**fields):
    yield "/v1/completions", {"prompt": "a", **fields}
    yield "/v1/chat/completions", {"messages": USER, **fields}
    yield "/v1/messages", {"messages": USER, "max_tokens": 1, **fields}
    yield "/v1/responses", {"input": "a", **fields}
    yield "/generate", {"inputs": "a", "parameters": {"do_sample": True, **fields}}
    yield "/invocations", {"inputs": "a", "parameters": {"do_sample": True, **fields}}


@pytest.mark.parametrize(("route", "body"), bodies())
def test_a_request_that_samples_takes_the_models_values(sampling_of, route, body):
    assert sampling_of(route, body) == Sampling(**STORED, bad_word_ids=[], allowed_token_ids=[])


@pytest.mark.parametrize(("route", "body"), bodies(temperature=1, top_k=0, top_p=None))
def test_a_value_that_is_given_wins_even_if_it_is_neutral(sampling_of, route, body):
    sampling = sampling_of(route, body)
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (1, None, 0.9)


@pytest.mark.parametrize(("route", "body"), [*bodies(temperature=0), ("/invocations", {"inputs": "a"})])
def test_a_greedy_request_takes_no_defaults(sampling_of, route, body):
    assert sampling_of(route, body) == Sampling(temperature=0, bad_word_ids=[], allowed_token_ids=[])


def test_settings_override_the_file_or_leave_it_out(folder):
    override = '{"top_k": 0, "temperature": 0.2}'
    assert read_sampling_defaults(folder, settings_of(override_generation_config=override)) == STORED | {
        "top_k": None,
        "temperature": 0.2,
    }
    assert read_sampling_defaults(folder, settings_of(generation_config="vllm")) == {}


@pytest.mark.parametrize("text", ["top_k=1", '{"top_p": 2}', '{"num_beams": 2}', "[]"])
def test_a_bad_override_stops_the_load(folder, text):
    with pytest.raises(ConfigError, match="override_generation_config="):
        read_sampling_defaults(folder, settings_of(override_generation_config=text))


def test_check_shows_the_sampling_defaults(folder):
    assert "temperature=0.6, top_k=1" in examine(str(folder), [], []).facts["Sampling defaults"]


def test_the_python_api_takes_the_defaults_and_samples_repeats_apart(folder):
    llm = headrace.LLM(folder)
    assert len({answer.text for answer in llm.generate(["Once"] * 3, max_tokens=9)}) == 1
    texts = [answer.text for answer in llm.generate(["Once"] * 3, max_tokens=9, top_k=0, seed=1)]
    assert len({*texts}) == 3
    assert texts[0] == llm.generate("Once", max_tokens=9, top_k=0, seed=1).text


def texts_of(runner, **body):
    answer = json.loads(respond(runner, settings_of(), {"max_tokens": 12, "ignore_eos": True, **body})[1])
    return [choice["text"] for choice in answer["choices"]]


@pytest.mark.parametrize("seed", [None, 7])
def test_repeated_prompts_get_samples_of_their_own(tiny_llama, seed):
    assert len({*texts_of(load(tiny_llama), prompt=["Once"] * 3, n=2, seed=seed)}) == 6


def test_under_a_seed_a_prompt_in_a_list_is_sampled_as_if_alone(tiny_llama):
    runner = load(tiny_llama)
    assert texts_of(runner, prompt=["a", "b"], n=2, seed=7)[2:] == texts_of(runner, prompt="b", n=2, seed=7)


def test_a_tasks_prefix_goes_before_the_prompt_and_not_before_bad_words(tmp_path):
    model = save_encoder_decoder(tmp_path, "t5")
    jobs = load_model(model, "m", settings_of(task="summarization"), share_out(settings_of()), None)
    request = jobs.parse(submit_of({"inputs": "a", "parameters": {"bad_words": ["b"]}})).transcript.request
    assert jobs.tokenizer.decode(request.sources[0]) == "<s>sum: a"
    assert jobs.tokenizer.batch_decode(request.sampling.bad_word_ids) == ["b", " b"]
