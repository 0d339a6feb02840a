"""Drafts tokens with a small model, which follows the large one's sequences in a cache of its own."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from headrace.contracts.errors import HeadraceError
from headrace.contracts.runner import Chunk, Runner
from headrace.engine.cache.cache import Cache
from headrace.engine.sampling.rules import LARGEST, Sampler, SampleRow
from headrace.engine.sequence import Sequence
from headrace.engine.speculation.ngram import NgramProposer

_USUAL_ACCEPTANCE, _PRIOR_TOKENS, _MEMORY = 0.65, 4.0, 0.96  # The last is what each verified token leaves of the past.
_IDLE_MEMORY = 0.995  # What a step with no draft leaves of it.
_VERIFYING_COST = 0.08  # Of one more row, as a share of a decode step.


@dataclass(frozen=True, slots=True)
class DraftModel:
    runner: Runner
    cost: float  # Of its decode step, as a share of the large model's.


@dataclass(eq=False, slots=True)
class _Follower:
    sequence: Sequence  # With the tokens that it knows of. Its drafts are not among them.
    drafts_run: list[int] = field(default_factory=list)  # Those that its cache holds after its computed tokens.
    has_drafted: bool = False
    num_accepted: float = 0.0  # This and the next fade.
    num_verified: float = 0.0

    @property
    def acceptance(self) -> float:
        return (self.num_accepted + _USUAL_ACCEPTANCE * _PRIOR_TOKENS) / (self.num_verified + _PRIOR_TOKENS)


class DraftProposer:
    """It samples with the large model's rules and noise, so that the two agree often at any temperature.

    It computes nothing for a sequence until drafts are wanted for it, and then catches up a step's budget at a time.
    Meanwhile, and for a sequence that it cannot follow, n-grams draft.
    """

    def __init__(self, model: DraftModel, sampler: Sampler, vocab_size: int) -> None:
        self._runner, self._cost = model.runner, model.cost + _VERIFYING_COST
        self._sampler, self._vocab_size = sampler, vocab_size
        self._cache = Cache(model.runner.capabilities)
        self._followers: dict[Sequence, _Follower] = {}
        self._ngrams = NgramProposer()

    def propose(self, limits: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        for sequence in self._followers.keys() - limits.keys():
            self._drop(sequence)
        for sequence, follower in self._followers.items():
            self._catch_up_with(sequence, follower)
        self._cache.begin_step(follower.sequence for follower in self._followers.values())
        sizes, chunks = self._runner.capabilities, {}
        for sequence, limit in [*limits.items()][: sizes.max_sequences]:
            if chunk := self._plan(sequence, limit, sizes.max_step_tokens // len(limits) - limit):
                chunks[sequence] = chunk
        drafts = self._draft(chunks)
        for sequence, follower in self._followers.items():
            follower.has_drafted = sequence in drafts
        return self._ngrams.propose({own: limit for own, limit in limits.items() if own not in drafts}) | drafts

    def learn(self, sequence: Sequence, num_drafted: int, num_accepted: int) -> None:
        if not ((follower := self._followers.get(sequence)) and follower.has_drafted):
            self._ngrams.learn(sequence, num_drafted, num_accepted)
            return
        num_verified = min(num_drafted, num_accepted + 1)
        follower.num_accepted = follower.num_accepted * _MEMORY**num_verified + num_accepted
        follower.num_verified = follower.num_verified * _MEMORY**num_verified + num_verified

    def forget(self, sequence: Sequence) -> None:
        self._ngrams.forget(sequence)
        self._drop(sequence)

    def _drop(self, sequence: Sequence) -> None:
        if follower := self._followers.pop(sequence, None):
            self._cache.release(follower.sequence)

    def _catch_up_with(self, sequence: Sequence, follower: _Follower) -> None:
        """Takes over the tokens that have come since, and counts as computed those that it drafted itself."""
        own = follower.sequence
        new = sequence.token_ids[len(own.token_ids) :]
        own.token_ids += new
        for drafted, token_id in zip(follower.drafts_run, new[:-1], strict=False):
            if drafted != token_id:
                break
            self._cache.confirm(own, 1)
        follower.drafts_run = []

    def _plan(self, sequence: Sequence, limit: int, budget: int) -> tuple[Chunk, int] | None:
        """The follower's next chunk, and the length of the draft that is to follow it."""
        if not (follower := self._follow(sequence, limit)):
            return None
        own, length = follower.sequence, self._draft_length(follower, limit)
        if not length:  # Drafting does not pay now. The memory of that fades, so that it is tried again.
            follower.num_accepted *= _IDLE_MEMORY
            follower.num_verified *= _IDLE_MEMORY
            return None
        start, count = own.num_computed_tokens, min(own.num_pending_tokens, max(2, budget))
        length *= count == own.num_pending_tokens
        token_ids, num_run = own.token_ids[start : start + count], max(0, length - 1)  # The last draft need not run.
        if not count or max(token_ids) >= self._runner.vocab_size or not self._cache.grow(own, num_run):
            return None
        return Chunk(token_ids, start, num_logits=min(1, length), **self._cache.advance(own, count, num_run)), length

    def _follow(self, sequence: Sequence, limit: int) -> _Follower | None:
        if sequence.images or len(sequence.token_ids) + limit > self._runner.capabilities.max_model_len:
            self._drop(sequence)
        elif sequence not in self._followers:
            own = Sequence(replace(sequence.request, scores_prompt=False, adapters=()), sequence.choice)
            own.token_ids = [*sequence.token_ids]
            if self._cache.admit(own, num_spare_blocks=0):
                self._followers[sequence] = _Follower(own)
        return self._followers.get(sequence)

    def _draft_length(self, follower: _Follower, limit: int) -> int:
        """The one that gives the most tokens for its cost."""
        gains = np.cumsum(follower.acceptance ** np.arange(limit + 1))
        return int(np.argmax(gains / (1 + self._cost * np.arange(limit + 1))))

    def _draft(self, planned: dict[Sequence, tuple[Chunk, int]]) -> dict[Sequence, list[int]]:
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence, (_, length) in planned.items() if length}
        chunks = {sequence: chunk for sequence, (chunk, _) in planned.items()}
        while chunks:
            picked, chunks = self._step(chunks, drafts), {}
            for sequence, token_id in picked.items():
                (draft := drafts[sequence]).append(token_id)
                first, length = planned[sequence]
                if len(draft) < length and token_id < self._runner.vocab_size:
                    self._followers[sequence].drafts_run.append(token_id)
                    start = first.end + len(draft) - 1
                    state_id = dict(first.saved_states).get(start, 0)
                    chunks[sequence] = replace(first, token_ids=[token_id], start=start, state_id=state_id)
        return drafts

    def _step(self, chunks: dict[Sequence, Chunk], drafts: dict[Sequence, list[int]]) -> dict[Sequence, int]:
        batch = [
            replace(chunk, saved_states=[saved for saved in chunk.saved_states if chunk.start < saved[0] <= chunk.end])
            for chunk in chunks.values()
        ]
        drafting, picked = [sequence for sequence in chunks if sequence in drafts], dict[Sequence, int]()
        for logits in self._runner.run(batch):
            own, drafting = drafting[: len(logits)], drafting[len(logits) :]
            rows = [SampleRow(sequence.after(drafts[sequence]), None) for sequence in own]
            outcomes = zip(own, self._sampler.pick(_as_wide_as(logits, self._vocab_size), rows), strict=True)
            picked |= {sequence: token.id for sequence, token in outcomes if not isinstance(token, HeadraceError)}
        return picked


def _as_wide_as(logits: Any, vocab_size: int) -> Any:
    """Models of one family pad their vocabularies differently. The logits are NumPy's or PyTorch's."""
    if logits.shape[1] == vocab_size:
        return logits
    wide = logits[:, np.arange(vocab_size).clip(max=logits.shape[1] - 1)]
    wide = np.ascontiguousarray(wide) if isinstance(wide, np.ndarray) else wide.float()
    wide[:, logits.shape[1] :] = -LARGEST
    return wide
