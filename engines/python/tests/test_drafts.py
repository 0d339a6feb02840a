"""Speculation saves steps, and changes no answer."""

import random
from dataclasses import replace

import numpy as np
import pytest

from driving import engine_of, load, run
from headrace import LLM
from headrace.contracts.errors import ConfigError
from headrace.contracts.request import Request, Sampling
from headrace.engine.engine import Engine
from headrace.engine.speculation.draft_model import DraftModel
from headrace.engine.speculation.ngram import NgramMatcher
from test_scheduler import HYBRID, LONG, PAGED, RECURRENT, ROOMY, FakeRunner, by_choice
from tiny_models import ARCHITECTURES, SMOLLM2, save_model

LOOPING = Sampling(temperature=0.5, logit_bias={1: 6.0, 2: 3.5}, frequency_penalty=0.05)


class Erring(FakeRunner):
    """Agrees with a FakeRunner, except in one step of every `period`."""

    period = 4

    def run(self, batch):
        return (
            logits if len(self.batches) % self.period else np.roll(logits.clip(-9), 1) for logits in super().run(batch)
        )


def test_a_draft_follows_the_longest_match_and_grows_with_it():
    assert NgramMatcher().propose([1, 2, 3, 4, 5, 6, 9, 2, 3], 7) == []
    assert NgramMatcher().propose([1, 2, 3, 4, 5, 6, 9, 1, 2, 3], 7) == [4, 5]
    assert NgramMatcher().propose([0, 1, 2, 3, 4, 5, 6, 7, 8, 1, 2, 3, 9, 0, 1, 2, 3], 7) == [4, 5, 6, 7]
    assert NgramMatcher().propose([0xD800, 200_000] * 6, 5) == [0xD800, 200_000] * 2 + [0xD800]


def test_after_a_rejected_draft_the_proposer_needs_a_longer_match():
    drafter, token_ids = NgramMatcher(), [1, 2, 3, 4, 5, 1, 2, 3]
    drafter.learn(is_hit=False)
    assert drafter.propose(token_ids, 7) == []
    drafter.learn(is_hit=True)
    assert drafter.propose(token_ids, 7) == [4, 5]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("capabilities", [PAGED, RECURRENT, HYBRID], ids=["paged", "few states", "hybrid"])
@pytest.mark.parametrize("has_draft_model", [False, True])
def test_random_traffic_gets_the_same_events_and_returns_every_block(capabilities, seed, has_draft_model):
    chance, runner = random.Random(seed), FakeRunner(replace(capabilities, max_draft_tokens=7))
    engine, requests = Engine(runner, DraftModel(Erring(capabilities), 0.1) if has_draft_model else None), []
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
    if has_draft_model:
        assert not any(group.pool.num_used_blocks for group in engine._scheduler.proposer._cache.groups)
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


@pytest.mark.parametrize(("period", "longest", "most_drafts"), [(10**6, 7, 400), (1, None, 100)])
def test_a_draft_models_length_follows_its_acceptance(period, longest, most_drafts):
    runner, small = FakeRunner(replace(LONG, max_draft_tokens=7)), Erring(LONG)
    small.period = period
    engine = Engine(runner, DraftModel(small, 0.1))
    run(engine, Request(0, ((1, 2, 3),), (400,), Sampling(temperature=0.3)))
    assert engine.load().num_draft_tokens < most_drafts
    assert longest in (None, len(runner.batches[len(runner.batches) // 2][0].token_ids) - 1)


def test_a_draft_model_does_no_work_for_a_full_batch():
    small = FakeRunner(ROOMY)
    engine = Engine(FakeRunner(replace(ROOMY, max_draft_tokens=7)), DraftModel(small, 0.1))
    run(engine, *(Request(number, ((1,) * 12,), (30,)) for number in range(6)))
    assert small.batches == []


def test_a_step_with_drafts_samples_once(monkeypatch):
    engine, calls = engine_of(runner := FakeRunner(replace(ROOMY, max_draft_tokens=7))), []
    monkeypatch.setattr(runner, "run", lambda batch, run=runner.run: [np.concatenate([*run(batch)])])
    monkeypatch.setattr(
        engine.sampler, "pick", lambda *given, pick=engine.sampler.pick: calls.append(1) or pick(*given)
    )
    run(engine, Request(0, ((1,) * 12,), (30,), Sampling(temperature=0, logit_bias={1: 99.0})))
    assert len(calls) == engine.load().num_steps < 10


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "gemma3_text"])
@pytest.mark.parametrize("extra_rows", [0, 9])
def test_a_draft_model_changes_no_answer(tmp_path, family, extra_rows):
    """It is a copy of the model, or else another with a wider vocabulary."""
    large = save_model(tmp_path / "large", family, **ARCHITECTURES.get(family, {}))
    small = save_model(tmp_path / "small", family, **ARCHITECTURES.get(family, {}), vocab_size=261 + extra_rows)
    plain, drafting = LLM(large, speculate=0), LLM(large, speculative_draft_model=small)
    drafting._generator.engine._scheduler.proposer._cost = 0.1  # As if it were much smaller.
    for options in ({"temperature": 0}, {"temperature": 1, "frequency_penalty": 0.5}, {"guided_regex": "[a-f]{70}"}):
        options |= {"max_tokens": 80, "seed": 1}
        assert drafting.generate(["A" * 70, "B"], **options) == plain.generate(["A" * 70, "B"], **options)
    load = drafting._generator.load()
    assert load.num_accepted_tokens > (0 if extra_rows else 150)


def test_a_draft_model_with_another_vocabulary_stops_the_load(tiny_llama):
    with pytest.raises(ConfigError, match=r"speculative_draft_model=.*vocabulary"):
        LLM(tiny_llama, speculative_draft_model=SMOLLM2)
