"""The response formats that a model's settings choose, and encoder-decoders on the engine."""

import json

import pytest

from driving import engine_of, load, respond, run, settings_of, tokens_of
from headrace.contracts.request import Request, Sampling
from headrace.contracts.settings import Setting, Settings
from tiny_models import save_encoder_decoder


@pytest.fixture(scope="module")
def runner(tiny_llama):
    return load(tiny_llama)


def ask(runner, lines, inputs="Hi", **parameters):
    settings = Settings(Setting(*line.split("=", 1), "test") for line in lines.split())
    status, body = respond(runner, settings, {"inputs": inputs, "parameters": parameters})
    assert status == 200, body
    values = list(map(json.loads, body.splitlines()))
    return values if "enable_streaming" in lines else values[0]


@pytest.mark.parametrize(
    ("lines", "is_list"),
    [
        ("option.rolling_batch=Disable", True),
        ("batch_size=2", True),
        ("engine=DeepSpeed", True),
        ("option.entryPoint=djl_python.transformers-neuronx", True),
        ("option.entryPoint=djl_python.huggingface", True),
        ("option.s3url=s3://a/b", True),
        ("engine=MPI", False),
        ("engine=DeepSpeed option.rolling_batch=deepspeed", False),
        ("option.rolling_batch=disable option.async_mode=true", False),
        ("option.entryPoint=djl_python.lmi_vllm.vllm_async_service option.output_formatter=unknown", False),
    ],
)
def test_the_settings_choose_between_an_object_and_a_pipelines_list(runner, lines, is_list):
    today = ask(runner, "")
    assert ask(runner, lines) == ([{"generated_text": "Hi" + today["generated_text"]}] if is_list else today)


def test_the_list_form_takes_the_parameters_of_generate(runner):
    def texts(*inputs, **parameters):
        return ask(runner, "batch_size=2", *inputs, return_full_text=False, **parameters)

    assert texts(["a", "b"], temperature=2, pad_token_id=0) == [*texts("a"), *texts("b")]
    assert texts(max_length=8) == texts(max_new_tokens=5) == texts(max_new_tokens=5, max_length=4)
    assert [len(samples) for samples in texts(["a", "b"], do_sample=True, num_return_sequences=3)] == [3, 3]
    ending = {"logit_bias": {"1": 100}, "details": True}
    assert texts(min_length=20, **ending)[0]["details"]["generated_tokens"] == 20 - 3 + 1
    assert texts(eos_token_id=9, logit_bias={"9": 100}) == [{"generated_text": ""}]


def test_the_legacy_stream_has_a_line_for_each_step_even_when_rows_start_and_end_apart(runner):
    prompts, options = ["a" * 200, "b" * 150, "c"], {"max_length": 210, "ignore_eos_token": True}
    steps = [line["outputs"] for line in ask(runner, "option.enable_streaming=TRUE", prompts, **options)]
    expected = [answer["generated_text"] for answer in ask(runner, "", prompts, **options)]
    assert (len(steps), ["".join(column) for column in zip(*steps, strict=True)]) == (208, expected)
    first, *rest = ask(runner, "option.enable_streaming=huggingface", ignore_eos_token=True)
    assert (first, len(rest)) == ({"outputs": ["Hi"]}, 50)


def test_stop_sequence_applies_to_every_request(runner):
    options = {"logit_bias": {"66": 100}, "max_new_tokens": 5}
    assert [ask(runner, lines, **options)["generated_text"] for lines in ("", 'option.stop_sequence=["aa"]')] == [
        "aaaaa",
        "",
    ]


def test_a_chat_template_may_come_from_the_settings(tiny_llama, tmp_path):
    (tmp_path / "t.jinja").write_text("<{{ messages[0].content }}>", encoding="utf-8-sig")
    for template in (tmp_path / "t.jinja", "<{{ messages[0].content }}>"):
        assert (
            load(tiny_llama, chat_template=template).tokenizer.render_chat([{"role": "user", "content": "a"}], {})
            == "<a>"
        )


@pytest.mark.parametrize("options", [{"quantize": "bitsandbytes8"}, {"dtype": "int8"}, {"load_in_8bit": True}])
def test_another_servers_quantisation_takes_its_nearest_meaning(tiny_llama, options):
    def logprobs(**options):
        return ask(load(tiny_llama, **options), "", details=True)

    assert logprobs(**options) == logprobs(quantize="int8") != logprobs()
    assert logprobs(**options, engine="transformers") == logprobs(engine="transformers")


@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_an_encoder_decoders_requests_are_as_alone_when_they_join_late_or_are_preempted(tmp_path, model_type):
    runner = load(save_encoder_decoder(tmp_path, model_type), max_rolling_batch_size=3)
    start, sampling = runner.capabilities.decoder_prompt, Sampling(temperature=0.7)
    requests = [
        Request(n, (start,), (12 - n,), sampling, seed=n, num_samples=4 - n, sources=((5, 6, 7 + n) * n,))
        for n in (1, 2, 3)
    ]
    alone = [run(engine_of(runner), request)[0] for request in requests]
    engine, events = engine_of(runner), []
    for request in requests:
        engine.add(request)
        events += engine.step() + engine.step()
    while not engine.is_idle:
        events += engine.step()
    assert engine.load().num_preemptions > 0
    for request, expected in zip(requests, alone, strict=True):
        own = [event for event in events if event.request_id == request.id]
        assert all(tokens_of(own, n) == tokens_of(expected, n) != [] for n in range(request.num_samples))


def test_t5_is_told_its_task_and_answers_under_that_tasks_key(tmp_path):
    folder = save_encoder_decoder(tmp_path, "t5")
    (plain,) = ask(load(folder), "option.task=text2text-generation", "sum: Hi")
    assert ask(load(folder, task="summarization"), "option.task=summarization") == [
        {"summary_text": plain["generated_text"]}
    ]
    assert respond(load(folder, max_model_len=9), settings_of(), {"inputs": "a" * 9})[0] == 424
