"""What every backend must do, through the real server. Each starts from its example, with a tiny model in float32."""

import json
from functools import partial

import pytest
import torch
from transformers import AutoTokenizer

from benchmarks.gguf_files import save_gguf
from harness import CHAT, ROOT, TEXT, Server, assert_refused, at_once, user, wait_until
from tiny_models import reference_model, save_model

SLOW = pytest.mark.slow_install
STAND_INS = ROOT / "tests/stand_ins"
CASES = [
    pytest.param(("native",), id="native"),
    pytest.param(("transformers",), id="transformers"),
    pytest.param(("transformers", "tensor_parallel_degree=2"), id="transformers-2"),
    pytest.param(("accelerate", "max_memory=cpu:300KB"), id="accelerate"),
    pytest.param(("deepspeed",), id="deepspeed-2"),
    pytest.param(("onnxruntime",), id="onnxruntime"),
    pytest.param(("neuron", "pythonExecutable=", f"env=PYTHONPATH={STAND_INS}"), id="neuron"),
    pytest.param(("llama-cpp",), id="llama.cpp", marks=SLOW),
    pytest.param(("xla", "env=PJRT_DEVICE=CPU,TPU_SKIP_MDS_QUERY=1"), id="xla", marks=SLOW),
]
CONTEXT = 200
PROMPTS = ["The mill", [5], "A longer prompt, which is read in several pieces. " * 3, "é🦒"]
TOLERANCE = 2e-3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("conformance"))


@pytest.fixture(scope="module", params=CASES)
def server(request, folder):
    example, *own = request.param
    weights = save_gguf(folder, folder.with_suffix(".gguf")) if example == "llama-cpp" else folder
    options = [f"model_id={weights}", "dtype=fp32", f"max_model_len={CONTEXT}", "max_rolling_batch_size=2"]
    options += ["max_rolling_batch_prefill_tokens=48", *own]
    arguments = [word for each in options for word in ("-o", f"option.{each}")]
    with Server([ROOT / "examples/backends" / example, *arguments]) as server:
        server.example = example
        yield server.ready()
        assert ("Traceback" in server.log, "compiled after the warm-up" in server.log) == (False, False)
        assert server.metric("worker_restarts_total") == 0


def complete(server, prompt, **body):
    options = {"temperature": 0, "max_tokens": 12, "ignore_eos": True, "logprobs": 2, **body}
    return server.json(TEXT, prompt=prompt, **options)["choices"][0]


def assert_alike(one, other):
    assert one["text"] == other["text"]
    assert one["logprobs"]["token_logprobs"] == pytest.approx(other["logprobs"]["token_logprobs"], abs=TOLERANCE)


def test_the_named_backend_runs(server):
    name = {"llama-cpp": "llama.cpp", "neuron": "transformers-neuronx"}.get(server.example, server.example)
    assert f"Backend {name}\n" in server.log
    assert name != "xla" or 4 <= int(server.wait_for_log(r"(\d+) graphs are compiled")[1]) <= 8
    assert ("on disk" in server.log, "take turns" in server.log) == (name == "accelerate", False)


@pytest.mark.parametrize("prompt", PROMPTS, ids=range(len(PROMPTS)))
def test_greedy_text_and_logprobs_are_those_of_transformers(server, folder, prompt):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([tokenizer.encode(prompt) if isinstance(prompt, str) else prompt])
    options = {"max_new_tokens": 12, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    expected = reference_model(folder).generate(ids, attention_mask=torch.ones_like(ids), **options)
    best = torch.cat(expected.logits).log_softmax(-1).topk(2).values
    actual = complete(server, prompt)
    assert actual["text"] == tokenizer.decode(expected.sequences[0, ids.shape[1] :], skip_special_tokens=True)
    assert actual["logprobs"]["token_logprobs"] == pytest.approx(best[:, 0].tolist(), abs=TOLERANCE)
    second = [min(each.values()) for each in actual["logprobs"]["top_logprobs"]]
    assert second == pytest.approx(best[:, 1].tolist(), abs=TOLERANCE)


def test_a_prompt_is_scored_as_by_transformers_or_that_is_refused_by_name(server, folder):
    ids, body = list(range(2, 102)), {"echo": True, "max_tokens": 0}
    if server.example == "neuron":
        assert_refused(server.post(TEXT, prompt=ids, logprobs=0, **body), "log-probabilities")
        return
    expected = reference_model(folder)(torch.tensor([ids])).logits[0].log_softmax(-1)[range(99), ids[1:]]
    assert complete(server, ids, **body)["logprobs"]["token_logprobs"][1:] == pytest.approx(
        expected.tolist(), abs=TOLERANCE
    )


@pytest.mark.parametrize("max_tokens", [1, 25])
def test_a_stream_joins_to_the_whole_text(server, max_tokens):
    options = {"max_tokens": max_tokens, "ignore_eos": True}
    assert server.streamed_text("The mill", **options) == server.text("The mill", **options) != ""


def test_a_chat_uses_the_template(server, folder):
    ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(user("Hi"), add_generation_prompt=True).input_ids
    answer = server.json(CHAT, messages=user("Hi"), temperature=0, max_tokens=12, ignore_eos=True)
    assert (answer["usage"]["prompt_tokens"], answer["choices"][0]["message"]["content"]) == (
        len(ids),
        complete(server, ids)["text"],
    )


def test_a_seed_fixes_the_sample(server):
    one, again, other = (complete(server, "a", temperature=1.5, seed=seed)["text"] for seed in (1, 1, 2))
    assert one == again != other


def test_a_stop_string_ends_the_text(server):
    options = {"logit_bias": {"66": 50, "67": 50}, "temperature": 2, "seed": 3, "max_tokens": 40}
    whole, stopped = complete(server, "a", **options), complete(server, "a", stop="ab", **options)
    assert (stopped["text"], stopped["finish_reason"]) == (whole["text"].partition("ab")[0], "stop")


def test_a_schema_is_enforced(server):
    schema = {"type": "array", "items": {"enum": ["é", 7]}, "minItems": 2, "maxItems": 2}
    answer = server.json("/generate", inputs="a", parameters={"do_sample": True, "seed": 1, "json_schema": schema})
    assert [each in ("é", 7) for each in json.loads(answer["generated_text"])] == [True, True]


def test_twenty_requests_through_two_slots_are_each_as_alone(server):
    calls = [
        partial(complete, server, PROMPTS[n % 4], max_tokens=3 + n % 7, temperature=n % 2, seed=n) for n in range(20)
    ]
    for together, call in zip(at_once(*calls), calls, strict=True):
        assert_alike(together, call())


def test_a_stream_that_opens_in_the_middle_of_another_harms_neither(server):
    body = {"prompt": "The mill", "temperature": 0, "max_tokens": 150, "ignore_eos": True}
    with server.http.stream("POST", TEXT, json=body | {"stream": True}) as response:
        lines = filter(None, response.iter_lines())
        first = next(lines)
        second = server.streamed_text([5], max_tokens=12, ignore_eos=True)
        events = [json.loads(each.removeprefix("data: ")) for each in (first, *lines) if "[DONE]" not in each]
    assert ("".join(each["choices"][0]["text"] for each in events), second) == (
        server.text(**body),
        complete(server, [5])["text"],
    )


def test_hanging_up_frees_the_slots(server):
    before, expected = server.metric("generated_tokens_total"), complete(server, "a")
    with server.open_request(TEXT, prompt=["a"] * 8, n=128, max_tokens=190, ignore_eos=True):
        wait_until(lambda: server.metric("batch_size") == 2)
    server.wait_until_idle()
    assert server.metric("generated_tokens_total") - before < 8 * 128 * 190 / 2
    assert_alike(complete(server, "a"), expected)


def test_the_context_can_be_filled_and_not_passed(server):
    assert complete(server, [5] * (CONTEXT - 3), max_tokens=3)["finish_reason"] == "length"
    assert_refused(server.post(TEXT, prompt=[5] * CONTEXT, stream=True), "context limit", str(CONTEXT))
