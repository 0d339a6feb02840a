"""Turns a step's logits into tokens where they lie, as the CPU's sampler would.

The host works out the edits while the device still runs the model. They go up in one copy, and the results come
down in one, which is the step's only wait.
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
from headrace.engine.sampling.rules import LARGEST, NOT_FINITE, Change, Edit, SampleRow, draws, edits_of, marked_ids
from headrace.kernels.gpu.checks import verified
from headrace.kernels.gpu.transfer import upload
from headrace.kernels.gpu.trials import Trials

_Arrays = dict[Any, NDArray[Any]]
_Rounds = dict[tuple[int, Change], list[tuple[int, Edit]]]
"""The rows whose nth edit is of one kind are edited together."""

_LEAST_WEIGHT = 1e-37


class GpuSampler:
    def __init__(self, vocab_size: int, device: str) -> None:
        self._vocab_size = vocab_size
        self._perturb = verified("perturb", Trials(torch.device(device), torch.float32).perturb(vocab_size))

    def warm_up(self) -> None:
        if find_spec("numba"):
            marked_ids(Watermark(1, 0), 0, 1)

    def pick(self, logits: Tensor, asks: list[SampleRow]) -> Iterator[ScoredToken | HeadraceError]:
        rounds, errors = self._rounds(asks)
        drawing = [(row, ask) for row, ask in enumerate(asks) if ask.known_id is None and draws(ask.sequence.request)]
        drawing.sort(key=lambda each: not _is_ranked(each[1]))
        counts = [_num_top_logprobs(each) for each in asks]
        most = max((each for each in counts if each is not None), default=None)
        arrays = self._edit_arrays(rounds) | self._draw_arrays(drawing) | ({} if most is None else _score_arrays(asks))
        sent = upload(arrays, logits.device)
        edited = logits.to(torch.float32, copy=True) if rounds or drawing else logits
        for key in sorted(rounds, key=lambda each: each[0]):
            _apply(edited, key[1], sent[key, "ids"], sent[key, "values"])
        chosen = edited.argmax(1)
        if drawing:
            weights = _filter(edited[sent["rows"]], sent["filters"], [ask for _, ask in drawing])
            chosen[sent["rows"]] = self._perturb(weights, sent["seeds"], sent["positions"]).argmax(1)
            if most is not None:
                edited[sent["rows"]] = weights.log()
        columns = [logits.amax(1).isfinite(), chosen]
        if most is not None:
            columns[1:] = _scores(logits, edited, chosen, sent, min(most, self._vocab_size))
        results = torch.cat([each.reshape(len(asks), -1).double() for each in columns], 1).tolist()
        for row, (ask, count, (is_finite, *rest)) in enumerate(zip(asks, counts, results, strict=True)):
            yield errors.get(row) or (_token(ask, count, *rest) if is_finite else GenerationError(NOT_FINITE))

    def _rounds(self, asks: list[SampleRow]) -> tuple[_Rounds, dict[int, HeadraceError]]:
        rounds: _Rounds = defaultdict(list)
        errors = {}
        for row, (sequence, known_id) in enumerate(asks):
            try:
                for number, edit in enumerate(edits_of(sequence, self._vocab_size) if known_id is None else ()):
                    rounds[number, edit.change].append((row, edit))
            except HeadraceError as error:
                errors[row] = error
        return rounds, errors

    def _edit_arrays(self, rounds: _Rounds) -> _Arrays:
        """Places in the flattened logits, with their values. For masks: rows, with their bits."""
        arrays: _Arrays = {}
        for key, edits in rounds.items():
            if key[1] is Change.KEEP:
                arrays[key, "ids"] = np.array([row for row, _ in edits])
                arrays[key, "values"] = np.stack([edit.ids.view(np.uint8) for _, edit in edits])
            else:
                arrays[key, "ids"] = np.concatenate([row * self._vocab_size + edit.ids for row, edit in edits])
                arrays[key, "values"] = np.concatenate([np.broadcast_to(e.values, e.ids.shape) for _, e in edits])
        return arrays

    def _draw_arrays(self, drawing: list[tuple[int, SampleRow]]) -> _Arrays:
        sequences, size = [ask.sequence for _, ask in drawing], self._vocab_size
        filters = [
            (min(each.temperature, LARGEST), min(each.top_k or size, size), each.top_p, each.min_p, each.typical_p)
            for each in (sequence.request.sampling for sequence in sequences)
        ]
        arrays: _Arrays = {
            "rows": np.array([row for row, _ in drawing]),
            "seeds": np.array([each.seed for each in sequences], np.uint64).view(np.int64),
            "positions": np.array([len(each.token_ids) for each in sequences]),
            "filters": np.array(filters, np.float32),
        }
        return arrays if drawing else {}


def _is_ranked(ask: SampleRow) -> bool:
    """Sorting is the dearest part, so such rows go first, and the others are spared it."""
    return bool(ask.sequence.request.sampling.top_k) or ask.sequence.request.sampling.top_p < 1


def _num_top_logprobs(ask: SampleRow) -> int | None:
    count = ask.sequence.request.num_top_logprobs
    return count if ask.known_id is None else count or 0


def _score_arrays(asks: list[SampleRow]) -> _Arrays:
    return {
        "known": np.array([-1 if known_id is None else known_id for _, known_id in asks]),
        "as sampled": np.array([known_id is None and each.request.scores_as_sampled for each, known_id in asks]),
    }


def _apply(logits: Tensor, change: Change, ids: Tensor, values: Tensor) -> None:
    flat = logits.view(-1)
    match change:
        case Change.ADD:
            flat.index_add_(0, ids, values)
        case Change.WEAKEN:
            old = flat[ids]
            flat[ids] = torch.where(old > 0, old / values, old * values).clamp(-LARGEST, LARGEST)
        case Change.SET:
            flat[ids] = values
        case Change.KEEP:
            bits = values[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=values.device) & 1
            logits[ids] = torch.where(
                bits.flatten(1)[:, : logits.shape[1]] > 0, logits[ids].clamp(-LARGEST), -torch.inf
            )


def _filter(logits: Tensor, filters: Tensor, asks: list[SampleRow]) -> Tensor:
    """Each token's weight, or 0. A filter keeps at least one token, and every token that ties with its last."""
    temperature, top_k, top_p, min_p, typical_p = filters.T[:, :, None]
    weights: Tensor = ((logits - logits.amax(1, keepdim=True)) / temperature).exp()
    floor = min_p.clamp(_LEAST_WEIGHT)
    if count := sum(map(_is_ranked, asks)):
        ranked = weights[:count].sort(1, descending=True).values
        kth = ranked.gather(1, top_k[:count].long() - 1)
        floor[:count] = floor[:count].maximum(kth).maximum(_cutoff(ranked, ranked * (ranked >= kth), top_p[:count]))
    weights = weights * (weights >= floor)
    if any(each.sequence.request.sampling.typical_p < 1 for each in asks):
        mean = weights.xlogy(weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True)
        closeness = 1 / (1 + (weights.log() - mean).abs())
        ranked, order = closeness.sort(1, descending=True)
        weights = weights * (closeness >= _cutoff(ranked, weights.gather(1, order), typical_p))
    return weights


def _cutoff(ranked: Tensor, masses: Tensor, share: Tensor) -> Tensor:
    """The key at which the masses, in order, reach that share of their sum. It is 0 for the whole."""
    sums = masses.cumsum(1)
    place = (sums < share * sums[:, -1:]).sum(1, keepdim=True).clamp(max=ranked.shape[1] - 1)
    return ranked.gather(1, place) * (share < 1)


def _scores(logits: Tensor, edited: Tensor, chosen: Tensor, sent: dict[Any, Tensor], count: int) -> list[Tensor]:
    ids = torch.where(sent["known"] < 0, chosen, sent["known"])[:, None]
    rows = torch.where(sent["as sampled"][:, None], edited, logits).float()
    logprobs = rows.log_softmax(1)
    best = logprobs.topk(count, 1)
    return [ids, logprobs.gather(1, ids), 1 + (rows > rows.gather(1, ids)).sum(1), best.indices, best.values]


def _token(ask: SampleRow, count: int | None, token_id: float, *scores: float) -> ScoredToken:
    if count is None:
        return ScoredToken(int(token_id))
    logprob, rank, *best = scores
    pairs = zip(map(int, best[: len(best) // 2]), best[len(best) // 2 :], strict=True)
    ranked = sorted((each for each in pairs if each[1] > -np.inf), key=lambda each: (-each[1], each[0]))
    return ScoredToken(int(token_id), logprob, tuple(ranked[:count]), None if ask.known_id is None else int(rank))
