import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from headrace.contracts.errors import GenerationError, InvalidRequestError
from headrace.contracts.request import Request, Sampling, Watermark
from headrace.engine.sampling import gpu as gpu_sampler
from headrace.engine.sampling.gpu import GpuSampler
from headrace.engine.sampling.rules import SampleRow
from headrace.engine.sequence import Sequence

SIZE = 261
OPTIONS = {
    "watermark": [Watermark(0.5, 2.0)],
    "logit_bias": [{3: 5.0, 260: -100.0}],
    "repetition_penalty": [0.5, 1.7, 1e300],
    "share_penalty": [2.0],
    "frequency_penalty": [1.5],
    "presence_penalty": [-1.0],
    "no_repeat_ngram_size": [1, 2, 9],
    "bad_word_ids": [[[4], [5, 6]]],
    "allowed_token_ids": [[4, 7, 99, 260]],
    "temperature": [0, 0.3, 2.0],
    "top_k": [1, 5, 999],
    "top_p": [0, 0.5, 0.95],
    "min_p": [0.1, 1],
    "typical_p": [0, 0.6],
}


class Thirds:
    """A grammar that allows every third token, or that cannot go on."""

    def __init__(self, fails=False):
        self.fails = fails

    def copy(self):
        return self

    def allowed(self):
        if self.fails:
            raise InvalidRequestError("no", "grammar")
        return np.packbits((np.arange(288) % 3 == 0) & (np.arange(288) < SIZE), bitorder="little").tobytes()


def random_ask(draw):
    sampling = Sampling(**{name: draw.choice(values) for name, values in OPTIONS.items() if draw.random() < 0.25})
    request = Request(
        0,
        (tuple(draw.choices(range(9), k=5)),),
        (99,),
        sampling,
        seed=draw.getrandbits(64),
        min_tokens=draw.choice([0, 9]),
        end_token_ids=frozenset(range(draw.choice([0, 100]))),
        num_top_logprobs=draw.choice([None, 0, 3]),
        scores_as_sampled=draw.random() < 0.5,
        grammar=Thirds() if draw.random() < 0.2 else None,
    )
    sequence = Sequence(request, 0)
    sequence.token_ids += (output := draw.choices(range(9), k=3))
    sequence.output_counts.update(output)
    return SampleRow(sequence, draw.randrange(SIZE) if draw.random() < 0.1 else None)


def plain_ask(**fields):
    return SampleRow(Sequence(Request(0, ((1,),), (9,), **fields), 0), None)


@pytest.fixture(scope="module")
def sampler(device):
    return GpuSampler(SIZE, str(device))


@pytest.mark.parametrize("seed", range(12))
def test_it_picks_and_scores_as_the_cpus_sampler_does(device, sampler, seed):
    pytest.importorskip("numba", reason="the CPU's sampler is built on it")
    from headrace.engine.sampling.cpu import CpuSampler

    draw = random.Random(seed)
    asks = [random_ask(draw) for _ in range(draw.choice([1, 3, 60]))]
    logits = 3 * torch.randn(len(asks), SIZE, generator=torch.Generator().manual_seed(seed))
    expected = list(CpuSampler(SIZE).pick(logits.numpy(), asks))
    for actual, wanted in zip(sampler.pick(logits.to(device), asks), expected, strict=True):
        assert (actual.id, actual.rank, actual.logprob is None) == (wanted.id, wanted.rank, wanted.logprob is None)
        if wanted.logprob is not None:
            scores = [[each.logprob, *(score for _, score in each.top_logprobs)] for each in (actual, wanted)]
            np.testing.assert_allclose(*scores, atol=1e-3, rtol=1e-5)


def test_draws_follow_the_probabilities_that_the_filters_leave(device, sampler):
    logits = torch.full((400, SIZE), -torch.inf)
    logits[:, 5:9] = torch.tensor([0.5, 0.25, 0.2, 0.05]).log()
    asks = [plain_ask(seed=n, sampling=Sampling(top_p=0.7)) for n in range(len(logits))]
    ids = [each.id for each in sampler.pick(logits.to(device, torch.float16), asks)]
    assert (set(ids), ids.count(5) / len(ids)) == ({5, 6}, pytest.approx(2 / 3, abs=0.07))


def test_a_bad_row_fails_alone_and_the_step_has_one_upload(device, sampler, monkeypatch):
    uploads, upload = [], gpu_sampler.upload
    monkeypatch.setattr(gpu_sampler, "upload", lambda *given: (uploads.append(given), upload(*given))[1])
    logits = torch.zeros(4, SIZE, device=device)
    logits[0, 7], logits[1, 7], logits[3, 9] = torch.nan, torch.inf, 99
    filtered = Sampling(top_p=0.5, typical_p=0.5)
    asks = [plain_ask(sampling=filtered, num_top_logprobs=2), plain_ask(), plain_ask(grammar=Thirds(fails=True))]
    *failures, token = sampler.pick(logits, [*asks, plain_ask(sampling=replace(filtered, top_k=3), grammar=Thirds())])
    assert [type(each) for each in failures] == [GenerationError, GenerationError, InvalidRequestError]
    assert (token.id, len(uploads)) == (9, 1)
