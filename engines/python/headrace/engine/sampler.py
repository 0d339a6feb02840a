"""Turns a row of logits into a token, in float32, with noise that depends on seed, position and token id alone."""

import math

import numpy as np

from headrace.contracts.errors import GenerationError
from headrace.contracts.events import ScoredToken
from headrace.contracts.request import Watermark
from headrace.contracts.runner import Logits
from headrace.engine.sequence import Sequence
from headrace.kernels.cpu import sampling
from headrace.kernels.cpu.emit import LANES
from headrace.kernels.cpu.memory import round_up

_LARGEST = 1e30  # Far enough inside float32 that a difference of two cannot overflow.
_WATERMARK_KEY = 15485863


class Sampler:
    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._row = np.empty(round_up(vocab_size, LANES), np.float32)
        self._ids = np.zeros(len(self._row), np.int32)
        self._spare = np.zeros(len(self._row), np.float32)

    def score(self, logits: Logits, token_id: int, num_alternatives: int) -> ScoredToken:
        """For a token of a prompt."""
        self._load(logits)
        return self._score_row(token_id, num_alternatives, rank=1 + int(np.count_nonzero(logits > logits[token_id])))

    def sample(self, logits: Logits, sequence: Sequence) -> ScoredToken:
        request, options = sequence.request, sequence.request.sampling
        self._load(logits)
        self._penalise(sequence)
        self._forbid(sequence)
        keeps_one = options.top_k == 1 or options.top_p == 0
        if options.is_greedy or (keeps_one and not request.scores_as_sampled):
            token_id, count = int(self._row.argmax()), 0
        else:
            token_id, count = self._draw(sequence)
        if request.num_alternatives is None:
            return ScoredToken(token_id)
        if not request.scores_as_sampled:
            self._load(logits)
        elif count:
            kept = np.log(self._row[:count])
            self._row[:] = -np.inf
            self._row[self._ids[:count]] = kept
        return self._score_row(token_id, request.num_alternatives)

    def warm_up(self) -> None:
        """For the kernels that an ordinary request does not reach."""
        sampling.keep_allowed(self._row, np.frombuffer(bytes(4), np.uint32), np.float32(0))
        sampling.shuffle_front(self._ids[:1], np.zeros(1, np.uint32))

    def _load(self, logits: Logits) -> None:
        self._row[self._vocab_size :] = -np.inf
        if not math.isfinite(sampling.copy_logits(logits, self._row)):
            raise GenerationError("The model gave logits that are not finite.")

    def _score_row(self, token_id: int, num_alternatives: int, rank: int | None = None) -> ScoredToken:
        row, best = self._row, self._ids[: min(num_alternatives, self._vocab_size)]
        normaliser = sampling.log_sum_exp(row)
        if len(best):
            sampling.find_best(row, best)
        alternatives = tuple((each, float(row[each]) - normaliser) for each in best.tolist() if row[each] > -np.inf)
        return ScoredToken(token_id, float(row[token_id]) - normaliser, alternatives, rank)

    def _penalise(self, sequence: Sequence) -> None:
        row, options = self._row, sequence.request.sampling
        if options.watermark:
            self._mark(options.watermark, sequence.token_ids[-1])
        if options.logit_bias:
            row[list(options.logit_bias)] += np.array(list(options.logit_bias.values()), np.float32)
        if (penalty := options.repetition_penalty) != 1:
            seen = np.array(sequence.token_ids)
            values = row[seen].astype(np.float64)
            penalty = min(max(penalty, 1 / _LARGEST), _LARGEST)
            row[seen] = np.where(values > 0, values / penalty, values * penalty).clip(-_LARGEST, _LARGEST)
        if options.share_penalty:
            np.subtract.at(row, sequence.token_ids, options.share_penalty / len(sequence.token_ids))
        if (options.frequency_penalty or options.presence_penalty) and sequence.output_counts:
            counts = np.array(list(sequence.output_counts.values()), np.float32)
            row[list(sequence.output_counts)] -= counts * options.frequency_penalty + options.presence_penalty

    def _mark(self, watermark: Watermark, previous_id: int) -> None:
        """The order is `torch.randperm`'s on a CPU, which is what detectors expect."""
        noise = np.random.RandomState(_WATERMARK_KEY * previous_id % 2**32)
        draws = noise.randint(0, 2**32, int(watermark.share * self._vocab_size), np.uint32)
        sampling.shuffle_front(self._ids[: self._vocab_size], draws)
        self._row[self._ids[: len(draws)]] += watermark.bias

    def _forbid(self, sequence: Sequence) -> None:
        """Some token is always left: where rules conflict, the later one wins."""
        row, request, options, token_ids = self._row, sequence.request, sequence.request.sampling, sequence.token_ids
        if 0 < (size := options.no_repeat_ngram_size) <= len(token_ids):
            runs = np.lib.stride_tricks.sliding_window_view(np.array(token_ids), size)
            row[runs[(runs[:, :-1] == runs[-1, 1:]).all(axis=1), -1]] = -_LARGEST
        for *start, last in options.banned_runs:
            if len(start) <= sequence.num_output_tokens and token_ids[len(token_ids) - len(start) :] == start:
                row[last] = -_LARGEST
        if sequence.num_output_tokens < request.min_tokens:
            row[list(request.end_token_ids)] = -np.inf
        if options.allowed_token_ids:
            kept = np.maximum(row[allowed := np.array(options.allowed_token_ids)], -_LARGEST)
            row[:] = -np.inf
            row[allowed] = kept
        if sequence.grammar:
            sampling.keep_allowed(row, np.frombuffer(sequence.grammar.allowed(), np.uint32), np.float32(-_LARGEST))

    def _draw(self, sequence: Sequence) -> tuple[int, int]:
        """With the number of candidates, whose ids and weights it leaves at the front of the arrays."""
        options = sequence.request.sampling
        top_k = options.top_k if options.top_k and options.top_k < self._vocab_size else len(self._row)
        filters = (float(options.top_p), float(options.min_p), float(options.typical_p))
        temperature = float(min(options.temperature, _LARGEST))
        count = sampling.keep_candidates(self._row, self._ids, self._spare, temperature, top_k, *filters)
        return int(sampling.draw(self._row, self._ids, count, np.uint64(sequence.seed), len(sequence.token_ids))), count
