"""The native backend's GPU path through the real server. With no GPU, Triton's interpreter runs its kernels."""

import re
from functools import partial

import pytest
import torch

from harness import TEXT, Server, at_once
from tiny_models import save_adapter, save_model

NUM_GPUS = torch.cuda.device_count()
SMALL = ["-o", "option.max_rolling_batch_size=4", "-o", f"option.enforce_eager={not NUM_GPUS}"]


def answer(server, **body):
    return server.json(TEXT, prompt="The mill", max_tokens=4, logprobs=1, **body)["choices"][0]


def test_two_ranks_answer_as_the_cpu_does_with_adapters_grammars_and_seeds(tmp_path):
    base = save_model(tmp_path / "base", attention_bias=True)
    save_adapter(base, base / "adapters/a", target_modules="all-linear")
    late = save_adapter(
        base,
        tmp_path / "late",
        seed=1,
        use_dora=True,
        bias="all",
        target_modules=["q_proj", "o_proj", "embed_tokens", "lm_head"],
    )
    bodies = [{"temperature": 0}, {"model": "a", "seed": 1, "top_p": 0.9}, {"guided_regex": "[a-f]{4}", "seed": 2}]

    def answers(server):
        first = at_once(*(partial(answer, server, **each) for each in bodies))
        server.http.post("/adapters/a/update", params={"src": late}).raise_for_status()
        return [*first, answer(server, **bodies[1]), answer(server, **bodies[1])]

    with Server([base, "-o", "option.dtype=fp32", "-o", "load_on_devices=cpu"]) as server:
        expected = answers(server.ready())
    variables = {} if NUM_GPUS > 1 else {"TRITON_INTERPRET": 1, "CUDA_VISIBLE_DEVICES": ""}
    with Server([base, *SMALL, "-o", "option.tensor_parallel_degree=2"], variables=variables) as server:
        actual = answers(server.ready())
        assert re.search("rank 1: Placing the weights", server.log)
        assert not re.search("WARN.*slower|Traceback", server.log)
    assert [each["text"] for each in actual] == [each["text"] for each in expected]
    scores = [[score for each in side for score in each["logprobs"]["token_logprobs"]] for side in (actual, expected)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)
    assert expected[1] != expected[3]


def test_without_triton_the_answer_is_the_same_and_the_log_says_why_it_is_slow(tmp_path):
    (tmp_path / "site/sitecustomize.py").parent.mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import sys; sys.modules['triton'] = None")
    folder = save_model(tmp_path / "tiny")
    with Server([folder, "-o", "option.dtype=fp32", "-o", "load_on_devices=cpu"]) as server:
        expected = server.ready().streamed_text("The mill", max_tokens=30, temperature=1, seed=1)
    variables = {"PYTHONPATH": tmp_path / "site"} | ({} if NUM_GPUS else {"TRITON_INTERPRET": 1})
    with Server([folder, "-o", "option.tensor_parallel_degree=1"], variables=variables) as server:
        assert server.ready().streamed_text("The mill", max_tokens=30, temperature=1, seed=1) == expected
        assert "The GPU kernel attend failed its check" in server.log
