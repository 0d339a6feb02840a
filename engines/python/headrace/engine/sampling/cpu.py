"""Turns a row of logits into a token, on the CPU, in float32."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import numpy as np

from headrace.contracts.errors import GenerationError, HeadraceError
from headrace.contracts.events import ScoredToken
from headrace.contracts.runner import Logits
from headrace.engine.sampling.rules import LARGEST, NOT_FINITE, Change, Edit, SampleRow, draws, edits_of
from headrace.engine.sequence import Sequence
from headrace.kernels.cpu import sampling
from headrace.kernels.cpu.emit import LANES
from headrace.kernels.cpu.memory import round_up

_MAX_THREADS = 8  # More threads would contend for the GIL.


class ThreadedSampler:
    """Splits a step's rows among threads. The kernels release the GIL, and the model's threads sleep meanwhile."""

    def __init__(self, vocab_size: int, num_threads: int) -> None:
        self._samplers = [CpuSampler(vocab_size) for _ in range(min(num_threads, _MAX_THREADS))]
        self._helpers = ThreadPoolExecutor(len(self._samplers), "headrace-sampler")

    def warm_up(self) -> None:
        self._samplers[0].warm_up()

    def pick(self, logits: Logits, rows: list[SampleRow]) -> list[ScoredToken | HeadraceError]:
        count = max(1, min(len(self._samplers), len(rows) // 2))
        parts = [slice(len(rows) * n // count, len(rows) * (n + 1) // count) for n in range(count)]
        own, *others = (self._samplers[n].pick(logits[part], rows[part]) for n, part in enumerate(parts))
        later = self._helpers.map(lambda outcomes: [*outcomes], others)
        return [*own, *chain.from_iterable(later)]


class CpuSampler:
    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._row = np.empty(round_up(vocab_size, LANES), np.float32)
        self._ids = np.zeros(len(self._row), np.int32)
        self._spare = np.zeros(len(self._row), np.float32)

    def pick(self, logits: Logits, rows: list[SampleRow]) -> Iterator[ScoredToken | HeadraceError]:
        for row, (sequence, known_id) in zip(logits, rows, strict=True):
            try:
                count = sequence.request.num_top_logprobs or 0
                yield self.sample(row, sequence) if known_id is None else self._score(row, known_id, count)
            except HeadraceError as error:
                yield error

    def _score(self, logits: Logits, token_id: int, num_top_logprobs: int) -> ScoredToken:
        """The logprob and rank of a prompt token."""
        self._load(logits)
        return self._score_row(token_id, num_top_logprobs, rank=1 + int(np.count_nonzero(logits > logits[token_id])))

    def sample(self, logits: Logits, sequence: Sequence) -> ScoredToken:
        request = sequence.request
        self._load(logits)
        for edit in edits_of(sequence, self._vocab_size):
            self._apply(edit)
        token_id, count = self._draw(sequence) if draws(request) else (int(self._row.argmax()), 0)
        if request.num_top_logprobs is None:
            return ScoredToken(token_id)
        if not request.scores_as_sampled:
            self._load(logits)
        elif count:
            kept = np.log(self._row[:count])
            self._row[:] = -np.inf
            self._row[self._ids[:count]] = kept
        return self._score_row(token_id, request.num_top_logprobs)

    def warm_up(self) -> None:
        sampling.keep_allowed(self._row, np.frombuffer(bytes(4), np.uint32), np.float32(0))
        sampling.shuffle_front(self._ids[:1], np.zeros(1, np.uint32))

    def _load(self, logits: Logits) -> None:
        self._row[self._vocab_size :] = -np.inf
        if not math.isfinite(sampling.copy_logits(logits, self._row)):
            raise GenerationError(NOT_FINITE)

    def _score_row(self, token_id: int, num_top_logprobs: int, rank: int | None = None) -> ScoredToken:
        row, best = self._row, self._ids[: min(num_top_logprobs, self._vocab_size)]
        normaliser = sampling.log_sum_exp(row)
        if len(best):
            sampling.find_best(row, best)
        top_logprobs = tuple((i, float(row[i]) - normaliser) for i in best.tolist() if row[i] > -np.inf)
        return ScoredToken(token_id, float(row[token_id]) - normaliser, top_logprobs, rank)

    def _apply(self, edit: Edit) -> None:
        row, (change, ids, values) = self._row, edit
        match change:
            case Change.ADD:
                np.add.at(row, ids, values)
            case Change.PENALIZE:
                old = row[ids].astype(np.float64)
                row[ids] = np.where(old > 0, old / values, old * values).clip(-LARGEST, LARGEST)
            case Change.SET:
                row[ids] = values
            case Change.KEEP:
                sampling.keep_allowed(row, ids, np.float32(values))

    def _draw(self, sequence: Sequence) -> tuple[int, int]:
        """Returns the sampled id and the number of candidates, whose ids and weights are left first in the arrays."""
        options = sequence.request.sampling
        top_k = options.top_k if options.top_k and options.top_k < self._vocab_size else len(self._row)
        filters = (float(options.top_p), float(options.min_p), float(options.typical_p))
        temperature = float(min(options.temperature, LARGEST))
        count = sampling.keep_candidates(self._row, self._ids, self._spare, temperature, top_k, *filters)
        return int(sampling.draw(self._row, self._ids, count, np.uint64(sequence.seed), len(sequence.token_ids))), count
