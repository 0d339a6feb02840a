"""On the native backend, nothing that the server is doing besides may change a request's numbers."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from driving import engine_of, load, random_ids, run, tokens_of
from headrace.contracts.request import Request, Sampling
from tiny_models import ARCHITECTURES, SMOLLM2, save_model, save_pruned

SAMPLING = Sampling(temperature=0.9, top_p=0.95, frequency_penalty=0.3)
WATCHED = Request(0, (tuple(random_ids(90)),), (45,), SAMPLING, seed=11, num_top_logprobs=3)
HYBRIDS = {"recurrent": "qwen3_5_text", "int8 recurrent experts": "qwen3_next", "two kinds of attention": "gemma3_text"}
CROWD = [Request(n, (tuple(random_ids(9 * n, n)),), (70,), SAMPLING, seed=n) for n in range(1, 8)]


@pytest.fixture(
    scope="module", params=["fp32", "bf16", "int8", "int4 experts", "pruned", "windowed", "smollm2", *HYBRIDS]
)
def loader(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    source = {
        "fp32": lambda: save_model(folder),
        "windowed": lambda: save_model(folder, "mistral", torch.float16, sliding_window=37),
        "int4 experts": lambda: save_model(folder, "qwen3_moe", **ARCHITECTURES["qwen3_moe"]),
        **{name: partial(save_model, folder, kind, **ARCHITECTURES[kind]) for name, kind in HYBRIDS.items()},
        "pruned": lambda: save_pruned(folder),
        "smollm2": lambda: SMOLLM2,
    }.get(request.param, lambda: save_model(folder, "qwen3", torch.bfloat16, head_dim=40))()
    quantize = (
        "int8" if request.param == "pruned" else next((q for q in ("int8", "int4") if q in request.param), "none")
    )
    precision = {"quantize": quantize, "dtype": "fp32" if request.param == "fp32" else "auto"}
    return lambda **options: engine_of(load(source, **precision, **options))


@pytest.fixture(scope="module")
def alone(loader):
    return tokens_of(*run(loader(num_cores=1, speculate=0), WATCHED))


def test_in_a_crowd_with_more_threads_and_a_split_prompt(loader, alone):
    engine = loader(num_cores=3, max_rolling_batch_prefill_tokens=23, max_rolling_batch_size=8)
    assert tokens_of(run(engine, *CROWD[:4], WATCHED, *CROWD[4:])[4]) == alone


def test_from_the_prefix_cache_whether_a_prompt_or_decoding_filled_it(loader, alone):
    engine = loader()
    run(engine, WATCHED)
    (again,) = run(engine, WATCHED)
    assert (again[0].num_cached_tokens, tokens_of(again)) == (64, alone)
    longer = WATCHED.prompts[0] + tuple(each.id for each in alone[:40])
    (continued,) = run(engine, replace(WATCHED, prompts=(longer,), max_tokens=(1,)))
    assert continued[0].num_cached_tokens == 128
    assert tokens_of(continued)[0].top_logprobs == alone[40].top_logprobs


def test_as_one_of_several_samples(loader, alone):
    (events,) = run(loader(), replace(WATCHED, num_samples=3))
    assert tokens_of(events) == alone


def test_with_drafts_that_are_accepted_and_rejected(loader):
    looping = replace(WATCHED, sampling=Sampling(temperature=50, allowed_token_ids=[5, 6]), max_tokens=(120,))
    assert run(engine := loader(), looping) == run(loader(speculate=0), looping)
    assert 0 < engine.load().num_accepted_tokens < engine.load().num_draft_tokens


def test_after_preemption(loader, alone):
    engine = loader(max_batch_total_tokens=192, enable_prefix_caching=False)
    assert tokens_of(run(engine, CROWD[2], WATCHED)[1]) == alone
    assert engine.load().num_preemptions > 0


def test_scored_as_a_prompt(loader, alone):
    whole = WATCHED.prompts[0] + tuple(each.id for each in alone)
    ((event,),) = run(loader(), replace(WATCHED, prompts=(whole,), max_tokens=(0,), scores_prompt=True))
    assert [replace(each, rank=None) for each in event.scores[-len(alone) :]] == alone
