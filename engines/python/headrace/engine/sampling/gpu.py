"""Samples a step's tokens on the GPU, by the same rules as the CPU sampler.

The host prepares the logit edits while the device still runs the model. One copy uploads the edits, and one copy
downloads the results, which is the step's only synchronisation.
"""

from collections import defaultdict
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.contracts.errors import GenerationError, HeadraceError
from headrace.contracts.events import ScoredToken
from headrace.contracts.request import Watermark
from headrace.engine.sampling.rules import LARGEST, NOT_FINITE, Change, Edit, SampleRow, draws, edits_of, green_list
from headrace.kernels.gpu.checks import verified
from headrace.kernels.gpu.transfer import upload
from headrace.kernels.gpu.trials import Trials

_Arrays = dict[Any, NDArray[Any]]
_Rounds = dict[tuple[int, Change], list[tuple[int, Edit]]]
"""Rows whose nth edit has the same kind are edited together, in one round."""

_MIN_WEIGHT = 1e-37


class GpuSampler:
    def __init__(self, vocab_size: int, device: str) -> None:
        self._vocab_size = vocab_size
        self._perturb = verified("perturb", Trials(torch.device(device), torch.float32).perturb(vocab_size))

    def warm_up(self) -> None:
        if find_spec("numba"):
            green_list(Watermark(1, 0), 0, 1)

    def pick(self, logits: Tensor, rows: list[SampleRow]) -> Iterator[ScoredToken | HeadraceError]:
        rounds, errors = self._rounds(rows)
        drawing = [(i, row) for i, row in enumerate(rows) if row.known_id is None and draws(row.sequence.request)]
        drawing.sort(key=lambda pair: not _needs_sort(pair[1]))
        counts = [_num_top_logprobs(row) for row in rows]
        max_top = max((count for count in counts if count is not None), default=None)
        arrays = self._edit_arrays(rounds) | self._draw_arrays(drawing)
        sent = upload(arrays if max_top is None else arrays | _score_arrays(rows), logits.device)
        edited = logits.to(torch.float32, copy=True) if rounds or drawing else logits
        for key in sorted(rounds, key=lambda key: key[0]):
            _apply(edited, key[1], sent[key, "ids"], sent[key, "values"])
        chosen = edited.argmax(1)
        if drawing:
            weights = _filter(edited[sent["rows"]], sent["filters"], [row for _, row in drawing])
            chosen[sent["rows"]] = self._perturb(weights, sent["seeds"], sent["positions"]).argmax(1)
            if max_top is not None:
                edited[sent["rows"]] = weights.log()
        columns = [logits.amax(1).isfinite(), chosen]
        if max_top is not None:
            columns[1:] = _scores(logits, edited, chosen, sent, min(max_top, self._vocab_size))
        results = torch.cat([column.reshape(len(rows), -1).double() for column in columns], 1).tolist()
        for i, (row, count, (is_finite, *rest)) in enumerate(zip(rows, counts, results, strict=True)):
            yield errors.get(i) or (_token(row, count, *rest) if is_finite else GenerationError(NOT_FINITE))

    def _rounds(self, rows: list[SampleRow]) -> tuple[_Rounds, dict[int, HeadraceError]]:
        rounds: _Rounds = defaultdict(list)
        errors = {}
        for i, (sequence, known_id) in enumerate(rows):
            try:
                for number, edit in enumerate(edits_of(sequence, self._vocab_size) if known_id is None else ()):
                    rounds[number, edit.change].append((i, edit))
            except HeadraceError as error:
                errors[i] = error
        return rounds, errors

    def _edit_arrays(self, rounds: _Rounds) -> _Arrays:
        """Indices into the flattened logits, with their values. For masks: row numbers, with their bitmasks."""
        arrays: _Arrays = {}
        for key, edits in rounds.items():
            if key[1] is Change.KEEP:
                arrays[key, "ids"] = np.array([i for i, _ in edits])
                arrays[key, "values"] = np.stack([edit.ids.view(np.uint8) for _, edit in edits])
            else:
                arrays[key, "ids"] = np.concatenate([i * self._vocab_size + edit.ids for i, edit in edits])
                values = [np.broadcast_to(edit.values, edit.ids.shape) for _, edit in edits]
                arrays[key, "values"] = np.concatenate(values)
        return arrays

    def _draw_arrays(self, drawing: list[tuple[int, SampleRow]]) -> _Arrays:
        sequences, size = [row.sequence for _, row in drawing], self._vocab_size
        filters = [
            (min(opts.temperature, LARGEST), min(opts.top_k or size, size), opts.top_p, opts.min_p, opts.typical_p)
            for opts in (sequence.request.sampling for sequence in sequences)
        ]
        arrays: _Arrays = {
            "rows": np.array([i for i, _ in drawing]),
            "seeds": np.array([sequence.seed for sequence in sequences], np.uint64).view(np.int64),
            "positions": np.array([len(sequence.token_ids) for sequence in sequences]),
            "filters": np.array(filters, np.float32),
        }
        return arrays if drawing else {}


def _needs_sort(row: SampleRow) -> bool:
    """Top-k and top-p need a costly sort. Their rows go first, so that the other rows can skip it."""
    return bool(row.sequence.request.sampling.top_k) or row.sequence.request.sampling.top_p < 1


def _num_top_logprobs(row: SampleRow) -> int | None:
    count = row.sequence.request.num_top_logprobs
    return count if row.known_id is None else count or 0


def _score_arrays(rows: list[SampleRow]) -> _Arrays:
    return {
        "known": np.array([-1 if known_id is None else known_id for _, known_id in rows]),
        "as sampled": np.array([row.known_id is None and row.sequence.request.scores_as_sampled for row in rows]),
    }


def _apply(logits: Tensor, change: Change, ids: Tensor, values: Tensor) -> None:
    flat = logits.view(-1)
    match change:
        case Change.ADD:
            flat.index_add_(0, ids, values)
        case Change.PENALIZE:
            old = flat[ids]
            flat[ids] = torch.where(old > 0, old / values, old * values).clamp(-LARGEST, LARGEST)
        case Change.SET:
            flat[ids] = values
        case Change.KEEP:
            bits = values[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=values.device) & 1
            logits[ids] = torch.where(
                bits.flatten(1)[:, : logits.shape[1]] > 0, logits[ids].clamp(-LARGEST), -torch.inf
            )


def _filter(logits: Tensor, filters: Tensor, rows: list[SampleRow]) -> Tensor:
    """Unnormalised probabilities, 0 where filtered out. A filter keeps at least one token, and ties at its cutoff."""
    temperature, top_k, top_p, min_p, typical_p = filters.T[:, :, None]
    weights: Tensor = ((logits - logits.amax(1, keepdim=True)) / temperature).exp()
    floor = min_p.clamp(_MIN_WEIGHT)
    if count := sum(map(_needs_sort, rows)):
        ranked = weights[:count].sort(1, descending=True).values
        kth = ranked.gather(1, top_k[:count].long() - 1)
        floor[:count] = floor[:count].maximum(kth).maximum(_cutoff(ranked, ranked * (ranked >= kth), top_p[:count]))
    weights = weights * (weights >= floor)
    if any(row.sequence.request.sampling.typical_p < 1 for row in rows):
        mean = weights.xlogy(weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True)
        closeness = 1 / (1 + (weights.log() - mean).abs())
        ranked, order = closeness.sort(1, descending=True)
        weights = weights * (closeness >= _cutoff(ranked, weights.gather(1, order), typical_p))
    return weights


def _cutoff(ranked: Tensor, masses: Tensor, share: Tensor) -> Tensor:
    """The value in `ranked` at which the cumulative mass reaches `share` of the total. 0 if `share` is 1."""
    sums = masses.cumsum(1)
    place = (sums < share * sums[:, -1:]).sum(1, keepdim=True).clamp(max=ranked.shape[1] - 1)
    return ranked.gather(1, place) * (share < 1)


def _scores(logits: Tensor, edited: Tensor, chosen: Tensor, sent: dict[Any, Tensor], count: int) -> list[Tensor]:
    ids = torch.where(sent["known"] < 0, chosen, sent["known"])[:, None]
    rows = torch.where(sent["as sampled"][:, None], edited, logits).float()
    logprobs = rows.log_softmax(1)
    best = logprobs.topk(count, 1)
    return [ids, logprobs.gather(1, ids), 1 + (rows > rows.gather(1, ids)).sum(1), best.indices, best.values]


def _token(row: SampleRow, count: int | None, token_id: float, *scores: float) -> ScoredToken:
    if count is None:
        return ScoredToken(int(token_id))
    logprob, rank, *best = scores
    pairs = zip(map(int, best[: len(best) // 2]), best[len(best) // 2 :], strict=True)
    ranked = sorted((pair for pair in pairs if pair[1] > -np.inf), key=lambda pair: (-pair[1], pair[0]))
    return ScoredToken(int(token_id), logprob, tuple(ranked[:count]), None if row.known_id is None else int(rank))
