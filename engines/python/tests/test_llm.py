import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from transformers import AutoTokenizer

import headrace
from headrace.backends.native.cpu.runner import CpuRunner
from headrace.text.generator import Generator
from tiny_models import SMOLLM2, reference_model, replace_keeping_size_and_mtime

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def llm():
    return headrace.LLM(SMOLLM2, dtype="fp32")


def test_chat_gives_the_answer_of_transformers(llm):
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    inputs = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    expected = reference_model(SMOLLM2).generate(**inputs, do_sample=False, max_new_tokens=40)[
        0, inputs.input_ids.shape[1] :
    ]
    completion = llm.chat(QUESTION, temperature=0, max_tokens=40)
    assert completion.token_ids == expected.tolist()
    assert str(completion) == tokenizer.decode(expected, skip_special_tokens=True)
    assert llm.chat(QUESTION[0]["content"], temperature=0, max_tokens=40) == completion


def test_a_list_threads_and_streams_all_give_the_solo_answers(llm):
    prompts, options = ["One, two,", "🦒 森 🦒", "def add(a, b):"], {"seed": 3, "max_tokens": 12}
    solo = [llm.generate(prompt, **options) for prompt in prompts]
    assert llm.generate(prompts, **options) == solo
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(lambda prompt: llm.generate(prompt, **options), prompts)) == solo
    streams = [llm.stream(prompt, **options) for prompt in prompts]
    firsts = [next(stream) for stream in streams]
    assert [first + "".join(rest) for first, rest in zip(firsts, streams, strict=True)] == [
        completion.text for completion in solo
    ]


def test_closing_a_stream_frees_its_place(tiny_llama):
    llm = headrace.LLM(tiny_llama, max_rolling_batch_size=1)
    stream = llm.stream("a", max_tokens=200, ignore_eos=True, seed=0)
    next(stream)
    stream.close()
    llm.generate("b", max_tokens=1)
    assert llm._generator.engine.load().num_steps < 20


def test_an_interrupted_step_leaves_nothing_wrong_in_the_cache(tiny_llama, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    llm, options = headrace.LLM(tiny_llama), {"temperature": 0, "max_tokens": 5}
    with monkeypatch.context() as patch:
        patch.setattr(CpuRunner, "run", interrupt)
        with pytest.raises(KeyboardInterrupt):
            llm.generate("x" * 100, **options)
    assert llm.generate("x" * 100, **options) == headrace.LLM(tiny_llama).generate("x" * 100, **options)


def test_keywords_rank_above_the_directorys_file(tiny_llama, tmp_path):
    shutil.copytree(tiny_llama, tmp_path / "weights")
    (tmp_path / "serving.properties").write_text("option.model_id=weights\noption.max_model_len=10\n")
    lengths = [
        len(headrace.LLM(tmp_path, **options).generate("a", ignore_eos=True).token_ids)
        for options in ({}, {"max_model_len": 20})
    ]
    assert lengths == [8, 18]


@pytest.mark.parametrize(
    ("parameters", "message"), [({"top_p": 2}, "top_p"), ({"temprature": 1}, "unknown field `temprature`")]
)
def test_a_bad_parameter_is_named(llm, parameters, message):
    with pytest.raises(headrace.InvalidRequestError, match=message):
        llm.stream("Hi", **parameters)


def test_numpy_numbers_are_numbers(llm):
    assert llm.generate("A", temperature=np.float64(0), max_tokens=np.int64(2)) == llm.generate(
        "A", temperature=0, max_tokens=2
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantise": "int8"}, "Did you mean option.quantize"),
        ({"entryPoint": "my_handler"}, "a handler runs only in the server"),
        ({"task": "embed"}, "only generates text"),
        ({"model_id": "config.json"}, "that is a file"),
        ({"model_id": '"a b" # small'}, "model_id=a b: there is no such folder"),
    ],
)
def test_an_option_that_cannot_be_honoured_stops_the_load(tiny_llama, options, message):
    with pytest.raises(headrace.ConfigError, match=message):
        headrace.LLM(tiny_llama, **options)


def test_a_missing_model_is_a_config_error(tmp_path):
    with pytest.raises(headrace.ConfigError, match="there is no such file or folder"):
        headrace.LLM(tmp_path / "absent")


def test_weights_that_change_during_the_load_stop_it(tiny_llama, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    monkeypatch.setattr(Generator, "__init__", lambda *_: replace_keeping_size_and_mtime(folder / "model.safetensors"))
    with pytest.raises(headrace.ConfigError, match="changed while it loaded"):
        headrace.LLM(folder)
