"""Turns a row of logits into a token, in float32, with noise that depends on seed, position and token id alone."""

import math

import numpy as np

from headrace.contracts.errors import GenerationError
from headrace.contracts.events import ScoredToken
from headrace.contracts.runner import Logits
from headrace.engine.sequence import Sequence
from headrace.kernels.cpu import sampling
from headrace.kernels.cpu.emit import LANES
from headrace.kernels.cpu.memory import round_up

_GREEDY_BELOW = 1e-5
_LARGEST = 1e30  # Far enough inside float32 that a difference of two cannot overflow.


class Sampler:
    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._row = np.empty(round_up(vocab_size, LANES), np.float32)
        self._ids = np.zeros(len(self._row), np.int32)
        self._spare = np.zeros(len(self._row), np.float32)

    def score(self, logits: Logits, token_id: int, num_alternatives: int) -> ScoredToken:
        self._load(logits)
        normaliser = sampling.log_sum_exp(self._row)
        best = self._ids[: min(num_alternatives, self._vocab_size)]
        if len(best):
            sampling.find_best(self._row, best)
        alternatives = tuple((each, float(logits[each]) - normaliser) for each in best.tolist())
        return ScoredToken(token_id, float(logits[token_id]) - normaliser, alternatives)

    def sample(self, logits: Logits, sequence: Sequence) -> ScoredToken:
        self._load(logits)
        self._adjust(sequence)
        token_id = self._pick(sequence)
        num_alternatives = sequence.request.num_alternatives
        return ScoredToken(token_id) if num_alternatives is None else self.score(logits, token_id, num_alternatives)

    def _load(self, logits: Logits) -> None:
        self._row[self._vocab_size :] = -np.inf
        if not math.isfinite(sampling.copy_logits(logits, self._row)):
            raise GenerationError("The model gave logits that are not finite.")

    def _adjust(self, sequence: Sequence) -> None:
        row, request, options = self._row, sequence.request, sequence.request.sampling
        if options.logit_bias:
            row[list(options.logit_bias)] += np.array(list(options.logit_bias.values()), np.float32)
        if (penalty := options.repetition_penalty) != 1:
            seen = np.array(sequence.token_ids)
            values = row[seen].astype(np.float64)
            penalty = min(max(penalty, 1 / _LARGEST), _LARGEST)
            row[seen] = np.where(values > 0, values / penalty, values * penalty).clip(-_LARGEST, _LARGEST)
        if (options.frequency_penalty or options.presence_penalty) and sequence.output_counts:
            counts = np.array(list(sequence.output_counts.values()), np.float32)
            row[list(sequence.output_counts)] -= counts * options.frequency_penalty + options.presence_penalty
        if 0 < (size := options.no_repeat_ngram_size) <= len(sequence.token_ids):
            runs = np.lib.stride_tricks.sliding_window_view(np.array(sequence.token_ids), size)
            row[runs[(runs[:, :-1] == runs[-1, 1:]).all(axis=1), -1]] = -_LARGEST  # Finite, in case no token is left.
        if sequence.num_output_tokens < request.min_tokens:
            row[list(request.end_token_ids)] = -np.inf

    def _pick(self, sequence: Sequence) -> int:
        options = sequence.request.sampling
        if options.temperature < _GREEDY_BELOW or options.top_k == 1 or options.top_p == 0:
            return int(self._row.argmax())
        top_k = options.top_k if options.top_k and options.top_k < self._vocab_size else len(self._row)
        filters = (float(options.top_p), float(options.min_p), float(options.typical_p))
        temperature = float(min(options.temperature, _LARGEST))
        count = sampling.keep_candidates(self._row, self._ids, self._spare, temperature, top_k, *filters)
        return int(sampling.draw(self._row, self._ids, count, np.uint64(sequence.seed), len(sequence.token_ids)))
