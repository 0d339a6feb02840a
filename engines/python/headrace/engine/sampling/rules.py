"""A request's logits processors, expressed as edits that a sampler can apply on any device."""

from collections.abc import Iterable, Iterator
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from headrace.contracts.errors import HeadraceError
from headrace.contracts.events import ScoredToken
from headrace.contracts.request import Request, Watermark
from headrace.engine.sequence import Sequence

LARGEST = 1e30  # Far enough inside float32 that the difference of two logits cannot overflow.
NOT_FINITE = "The model gave logits that are not finite."

_WATERMARK_KEY = 15485863


class SampleRow(NamedTuple):
    """What one row of logits is for."""

    sequence: Sequence
    known_id: int | None  # The next prompt token, if the row only gives its logprob. None if a token is to be sampled.


class Sampler(Protocol):
    def pick(self, logits: Any, rows: list[SampleRow]) -> Iterable[ScoredToken | HeadraceError]:
        """One outcome for each row. The noise depends on seed, position and token id alone."""
        ...

    def warm_up(self) -> None:
        """Compiles the kernels that an ordinary warm-up request does not reach."""
        ...


class Change(Enum):
    ADD = auto()  # Once for each time that an id is listed.
    PENALIZE = auto()  # Repetition penalty: divides positive logits and multiplies the rest, clamped to LARGEST.
    SET = auto()
    KEEP = auto()  # A mask: `ids` are 32-bit words with a bit for each token. Allowed logits are at least -LARGEST.


class Edit(NamedTuple):
    change: Change
    ids: NDArray[Any]
    values: NDArray[np.float32]  # A scalar, or one value for each id.


def draws(request: Request) -> bool:
    """Whether the request samples at random. False if the argmax wins in any case."""
    keeps_one = request.sampling.top_k == 1 or request.sampling.top_p == 0
    return not (request.sampling.is_greedy or (keeps_one and not request.scores_as_sampled))


def edits_of(sequence: Sequence, vocab_size: int) -> Iterator[Edit]:
    """The sequence's logit edits, in order. Some token always survives: where edits conflict, the later wins."""
    yield from _penalties(sequence, vocab_size)
    request, options, token_ids = sequence.request, sequence.request.sampling, sequence.token_ids
    if 0 < (size := options.no_repeat_ngram_size) <= len(token_ids):
        ngrams = np.lib.stride_tricks.sliding_window_view(np.array(token_ids), size)
        yield _edit(Change.SET, ngrams[(ngrams[:, :-1] == ngrams[-1, 1:]).all(axis=1), -1], -LARGEST)
    if banned := [
        last
        for *start, last in options.bad_word_ids
        if len(start) <= sequence.num_output_tokens and token_ids[len(token_ids) - len(start) :] == start
    ]:
        yield _edit(Change.SET, banned, -LARGEST)
    if sequence.num_output_tokens < request.min_tokens:
        yield _edit(Change.SET, [*request.end_token_ids], -np.inf)
    if options.allowed_token_ids:
        is_allowed = np.zeros(-(-vocab_size // 32) * 32, bool)
        is_allowed[options.allowed_token_ids] = True
        yield _keep(np.packbits(is_allowed, bitorder="little").tobytes(), vocab_size)
    if sequence.grammar and (bits := sequence.grammar.allowed()):
        yield _keep(bits, vocab_size)


def _penalties(sequence: Sequence, vocab_size: int) -> Iterator[Edit]:
    options, token_ids, counts = sequence.request.sampling, sequence.token_ids, sequence.output_counts
    if options.watermark:
        yield _edit(Change.ADD, green_list(options.watermark, token_ids[-1], vocab_size), options.watermark.bias)
    if options.logit_bias:
        yield _edit(Change.ADD, [*options.logit_bias], [*options.logit_bias.values()])
    if options.repetition_penalty != 1:
        yield _edit(Change.PENALIZE, token_ids, min(max(options.repetition_penalty, 1 / LARGEST), LARGEST))
    if options.share_penalty:
        yield _edit(Change.ADD, token_ids, -options.share_penalty / len(token_ids))
    if (options.frequency_penalty or options.presence_penalty) and counts:
        amounts = np.array([*counts.values()], np.float32) * options.frequency_penalty + options.presence_penalty
        yield _edit(Change.ADD, [*counts], -amounts)


def green_list(watermark: Watermark, previous_id: int, vocab_size: int) -> NDArray[np.int32]:
    """The watermark's green list, in the order of `torch.randperm` on a CPU, which detectors expect."""
    from headrace.kernels.cpu.sampling import shuffle_front  # Nothing else on a GPU needs Numba.

    noise = np.random.RandomState(_WATERMARK_KEY * previous_id % 2**32)
    numbers = noise.randint(0, 2**32, int(watermark.share * vocab_size), np.uint32)
    shuffle_front(ids := np.empty(vocab_size, np.int32), numbers)
    return ids[: len(numbers)]


def _edit(change: Change, ids: ArrayLike, values: ArrayLike) -> Edit:
    return Edit(change, np.asarray(ids, np.int64), np.asarray(values, np.float32))


def _keep(bits: bytes, vocab_size: int) -> Edit:
    return Edit(Change.KEEP, np.frombuffer(bits, np.uint32, -(-vocab_size // 32)), np.asarray(-LARGEST, np.float32))
