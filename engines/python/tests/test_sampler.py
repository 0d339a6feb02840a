from collections import Counter

import numpy as np
import pytest
import torch
import transformers

from headrace.contracts.request import Request, Sampling, Watermark
from headrace.engine.sampling.cpu import CpuSampler
from headrace.engine.sequence import Sequence
from headrace.kernels.cpu.sampling import keep_candidates


def sample(logits, prompt=(0,), output=(), seed=0, request=None, **options):
    sequence = Sequence(Request(0, (tuple(prompt),), (99,), Sampling(**options), seed, **(request or {})), 0)
    for token_id in output:
        sequence.append(token_id)
    return CpuSampler(len(logits)).sample(np.array(logits, np.float32), sequence)


@pytest.mark.parametrize("seed", range(150))
def test_the_filters_keep_the_tokens_that_transformers_keeps(seed):
    chance = np.random.default_rng(seed)
    logits = (chance.normal(size=2000) * chance.choice([0.5, 3, 8])).astype(np.float32)
    temperature, top_k = chance.choice([0.7, 1.0, 1.8]), int(chance.choice([2, 40, 1999, 2000]))
    top_p, min_p, typical_p = (
        chance.choice([0.1, 0.9, 1.0]),
        chance.choice([0, 0, 0.05]),
        chance.choice([0.3, 0.95, 1, 1]),
    )
    warpers = [
        transformers.TemperatureLogitsWarper(float(temperature)),
        transformers.TopKLogitsWarper(top_k),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
        *([transformers.TypicalLogitsWarper(typical_p)] if typical_p < 1 else []),
    ]
    expected = transformers.LogitsProcessorList(warpers)(None, torch.tensor(logits)[None].double())[0].softmax(-1)
    row, ids = logits.copy(), np.zeros(2000, np.int32)
    count = keep_candidates(row, ids, np.zeros(2000, np.float32), temperature, top_k, top_p, min_p, typical_p)
    actual = np.zeros(2000)
    actual[ids[:count]] = row[:count] / row[:count].sum()
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_draws_follow_the_distribution(varied):
    shares, num_draws = np.array([0.5, 0.02, 0.3, 0.0001, 0.1799]), 4000
    ways = ({"seed": n} if varied == "seed" else {"prompt": [0] * (n + 1)} for n in range(num_draws))
    counts = Counter(sample(np.log(shares) * 0.5, temperature=0.5, **options).id for options in ways)
    errors = [abs(counts[token] - num_draws * share) / np.sqrt(num_draws * share) for token, share in enumerate(shares)]
    assert max(errors) < 4


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 1e-30},
        {"temperature": 1e-4},
        {"top_p": 0},
        {"top_p": 1e-4},
        {"min_p": 1},
        {"top_k": 1},
    ],
)
def test_extreme_values_give_the_best_token(options):
    assert {sample([60000.0, 60004.0, -60000.0, 60003.5], seed=seed, **options).id for seed in range(20)} == {1}


@pytest.mark.parametrize("share", [0, 1e-300, 1e-9])
def test_the_smallest_typical_p_keeps_the_most_typical_token(share):
    assert {sample([0.0, 2.0, 1.5, 1.0], seed=seed, typical_p=share).id for seed in range(20)} == {2}


@pytest.mark.parametrize("value", [1e-300, 1e300])
@pytest.mark.parametrize("name", ["temperature", "repetition_penalty", "typical_p"])
def test_no_legal_value_gives_a_token_outside_the_vocabulary(name, value):
    options = {name: min(value, 1) if name == "typical_p" else value}
    assert {
        sample([3.0, -2.0, 0.0], prompt=[0, 1, 2], seed=seed, top_k=10**30, **options).id for seed in range(20)
    } <= {0, 1, 2}


@pytest.mark.parametrize(
    ("logits", "context", "options", "winner"),
    [
        ([4, 2.1, 0], {"prompt": [0, 0]}, {"repetition_penalty": 2}, 1),
        ([4, 1.9, 0], {"prompt": [0, 0]}, {"repetition_penalty": 2}, 0),
        ([-1, -1.9, -5], {"prompt": [2], "output": [0]}, {"repetition_penalty": 2}, 1),
        ([4, 2.1, 0], {"output": [0, 0]}, {"frequency_penalty": 1}, 1),
        ([4, 1.9, 0], {"output": [0, 0]}, {"frequency_penalty": 1}, 0),
        ([4, 3.1, 0], {"output": [0, 0]}, {"presence_penalty": 1}, 1),
        ([4, 2.9, 0], {"output": [0, 0]}, {"presence_penalty": 1}, 0),
        ([4, 3.9, 0], {"prompt": [0, 0]}, {"presence_penalty": 2, "frequency_penalty": 2}, 0),
        ([4, 3, 0], {}, {"logit_bias": {2: 4.5}}, 2),
        ([4, 3, 0], {"request": {"min_tokens": 1, "end_token_ids": frozenset({0})}}, {}, 1),
        ([4, 3, 0], {"request": {"min_tokens": 1, "end_token_ids": frozenset({0})}, "output": [2]}, {}, 0),
    ],
)
def test_penalties_and_biases_move_logits_by_their_stated_amounts(logits, context, options, winner):
    assert sample(logits, temperature=0, **context, **options).id == winner


def test_logprobs_are_the_models_own_whatever_the_sampling():
    logits = np.random.default_rng(0).normal(size=1001) * 4
    token = sample(logits, temperature=0.01, top_p=0.2, logit_bias={7: 100}, request={"num_top_logprobs": 5})
    expected = torch.tensor(logits).log_softmax(-1)
    assert (token.id, token.logprob) == (7, pytest.approx(float(expected[7]), abs=1e-5))
    assert [token_id for token_id, _ in token.top_logprobs] == expected.topk(5).indices.tolist()
    assert [logprob for _, logprob in token.top_logprobs] == pytest.approx(expected.topk(5).values.tolist(), abs=1e-5)


@pytest.mark.parametrize("previous", [0, 1, 277, 999])
def test_the_watermark_favours_the_tokens_that_transformers_detects(previous):
    marker = transformers.WatermarkLogitsProcessor(1000, "cpu", greenlist_ratio=0.25, bias=2.0)
    expected = marker(torch.tensor([[previous]]), torch.zeros(1, 1000))[0].log_softmax(-1)
    scoring = {"num_top_logprobs": 1000, "scores_as_sampled": True}
    token = sample(np.zeros(1000), [previous], request=scoring, temperature=0, watermark=Watermark(0.25, 2.0))
    assert [score for _, score in sorted(token.top_logprobs)] == pytest.approx(expected.tolist(), abs=1e-5)
