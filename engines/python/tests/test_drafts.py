"""Speculation saves steps, and changes no answer."""

import random
from dataclasses import replace

import pytest

from driving import engine_of, load, run
from headrace.contracts.request import Request, Sampling
from headrace.engine.speculation.ngram import NgramProposer
from test_scheduler import HYBRID, PAGED, RECURRENT, ROOMY, FakeRunner, by_choice
from tiny_models import SMOLLM2

LOOPING = Sampling(temperature=0.5, logit_bias={1: 6.0, 2: 3.5}, frequency_penalty=0.05)


def test_a_draft_follows_the_longest_match_and_grows_with_it():
    assert NgramProposer().propose([1, 2, 3, 4, 5, 6, 9, 2, 3], 7) == []
    assert NgramProposer().propose([1, 2, 3, 4, 5, 6, 9, 1, 2, 3], 7) == [4, 5]
    assert NgramProposer().propose([0, 1, 2, 3, 4, 5, 6, 7, 8, 1, 2, 3, 9, 0, 1, 2, 3], 7) == [4, 5, 6, 7]
    assert NgramProposer().propose([0xD800, 200_000] * 6, 5) == [0xD800, 200_000] * 2 + [0xD800]


def test_after_a_rejected_draft_the_proposer_needs_a_longer_match():
    drafter, token_ids = NgramProposer(), [1, 2, 3, 4, 5, 1, 2, 3]
    drafter.learn(is_hit=False)
    assert drafter.propose(token_ids, 7) == []
    drafter.learn(is_hit=True)
    assert drafter.propose(token_ids, 7) == [4, 5]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("capabilities", [PAGED, RECURRENT, HYBRID], ids=["paged", "few states", "hybrid"])
def test_random_traffic_gets_the_same_events_and_returns_every_block(capabilities, seed):
    chance, runner = random.Random(seed), FakeRunner(replace(capabilities, max_draft_tokens=7))
    engine, requests = engine_of(runner), []
    for number in range(20):
        extras = {
            "num_samples": chance.choice([1, 2]),
            "num_top_logprobs": 1,
            "end_token_ids": frozenset({2} if number % 3 else ()),
        }
        requests.append(
            Request(number, ((1,) * chance.randint(1, 12),), (chance.randint(1, 36),), LOOPING, seed=number, **extras)
        )
    while requests:
        together = [requests.pop() for _ in range(min(len(requests), chance.randint(1, 3)))]
        for request, events in zip(together, run(engine, *together), strict=True):
            assert by_choice(events) == by_choice(*run(engine_of(FakeRunner(ROOMY)), request))
    assert not any(group.pool.num_used_blocks for group in engine._scheduler.cache.groups)
    assert any(chunk.num_logits > 2 for batch in runner.batches for chunk in batch)


@pytest.mark.parametrize(("num_streams", "most_rows"), [(1, 8), (2, 4), (4, 2), (5, 1)])
def test_drafts_shrink_as_the_batch_fills(num_streams, most_rows):
    runner, sure = FakeRunner(replace(ROOMY, max_draft_tokens=7)), Sampling(temperature=0, logit_bias={1: 99.0})
    run(engine_of(runner), *(Request(number, ((1,) * 12,), (30,), sure) for number in range(num_streams)))
    assert max(chunk.num_logits for batch in runner.batches for chunk in batch) == most_rows


def test_a_real_model_repeats_a_text_in_few_steps_and_with_the_same_bits():
    engines = [engine_of(load(SMOLLM2, quantize="int8", speculate=num_drafts)) for num_drafts in (0, 7)]
    text = "A headrace is the channel that carries water from a river or a pond to the wheel of a mill.\n"
    prompt = tuple(engines[0]._runner.tokenizer.encode(text * 2, add_special_tokens=False))
    request = Request(0, (prompt,), (48,), Sampling(temperature=0.3, presence_penalty=0.1), seed=1, num_top_logprobs=2)
    assert run(engines[0], request) == run(engines[1], request)
    assert (engines[0].load().num_steps, engines[1].load().num_steps < 16) == (48, True)
