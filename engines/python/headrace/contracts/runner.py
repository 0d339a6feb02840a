"""The interface between the engine and a backend: a Runner turns a batch of tokens into logits."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from headrace.contracts.adapter import Adapter
from headrace.contracts.cache import CacheSize, PoolSize
from headrace.contracts.tokenizer import Tokenizer

Logits = NDArray[np.float32]

MAX_LOGIT_ROWS = 64
"""Rows in one slice of logits, unless a GPU batch has more sequences. A whole prompt's logits would take gigabytes."""

_NO_BYTES = CacheSize()
_NO_BLOCKS = PoolSize()


@dataclass(frozen=True, slots=True)
class GivenRows:
    """Vectors that come with some tokens, as float32 bytes, so that they can cross to other ranks."""

    positions: Sequence[int]  # In the sequence.
    embeddings: bytes  # [token, dimension], in place of the tokens' own. May be empty.
    additions: bytes  # [token, number, dimension], for the places in `Model.additions`. May be empty.


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one sequence. Its blocks already hold the KV cache before `start`."""

    token_ids: Sequence[int]
    start: int
    block_ids: Sequence[int]
    num_logits: int  # Logits are wanted for this many of the last tokens.
    source: Sequence[int] = ()  # The encoder's input, for an encoder-decoder model.
    adapter: Adapter | None = None  # Only for a Runner that is Adaptable.
    window_block_ids: Sequence[int] = ()  # The sliding-window group's block table, if it differs from `block_ids`.
    state_id: int = 0  # The block that holds the recurrent state at `start`. Not read if `start` is 0.
    saved_states: Sequence[tuple[int, int]] = ()  # Snapshots to take: (position, block id), ascending, up to `end`.
    given: GivenRows | None = None
    # Each of the rest has an entry for each token, or is empty.
    type_ids: Sequence[int] = ()
    rope_positions: Sequence[Sequence[int]] = ()  # M-RoPE's three, where they are not all the token's position.
    last_seen: Sequence[int] = ()  # The last position that it attends to, if that may be later than its own.
    window_last_seen: Sequence[int] = ()  # The same for the layers with a sliding window.

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    def part(self, first: int, end: int, num_logits: int) -> "Chunk":
        """Some of its tokens, counted from its start."""
        by_token = ("token_ids", "type_ids", "rope_positions", "last_seen", "window_last_seen")
        own = {name: getattr(self, name)[first:end] for name in by_token}
        return replace(self, start=self.start + first, num_logits=num_logits, **own)


@dataclass(frozen=True, slots=True)
class Capabilities:
    """What the scheduler may ask of a Runner.

    A Runner with fixed slots has one block for each slot, of `max_model_len` tokens, and shares none.
    A Runner that shares blocks must store all of a step's keys in a layer before it attends in that layer,
    because a chunk may read blocks that an earlier chunk of the same batch fills.
    """

    max_model_len: int
    max_sequences: int
    max_step_tokens: int  # The token budget. Without chunked prefill, a step's only prompt may exceed it.
    num_blocks: int
    block_size: int
    shares_blocks: bool
    max_idle_blocks: int = 0  # With this many idle cached blocks, the pool evicts before it touches new memory.
    window: int = 0  # The sliding window, if some layers have one.
    window_blocks: PoolSize = _NO_BLOCKS
    states: PoolSize = _NO_BLOCKS  # The pool of recurrent states, if some layers are recurrent.
    cache_size: CacheSize = _NO_BYTES
    chunks_prefill: bool = True  # Chunked prefill.
    mixes_prefill_with_decode: bool = True  # Prefill and decode may share a batch.
    scores_prompts: bool = True  # Prompt logprobs.
    decoder_prompt: tuple[int, ...] = ()  # An encoder-decoder's start tokens. The user's prompt goes to the encoder.
    max_draft_tokens: int = 0  # Above 0 only if the Runner can roll back rejected draft tokens.
    num_idle_threads: int = 1  # Threads that are idle between steps, which the sampler may use.
    logits_device: str | None = None  # If set, the logits are PyTorch tensors on this device, and are sampled there.


class Runner(Protocol):
    tokenizer: Tokenizer
    capabilities: Capabilities
    vocab_size: int

    def run(self, batch: Sequence[Chunk]) -> Iterator[Any]:
        """Writes the batch's KV cache, and yields the requested logits in order, as [rows, vocab_size] slices.

        The caller drains the iterator, and is done with each slice before it asks for the next.
        If prefill mixes with decode, every started sequence is in every batch, so an absent sequence has ended.
        """
        ...


class EncoderRunner(Protocol):
    """Gives hidden states, or a classifier's logits, where a Runner gives the logits of the next token."""

    capabilities: Capabilities
    vocab_size: int

    def run(self, batch: Sequence[Chunk]) -> Iterable[NDArray[np.float32]]:
        """An array for each chunk that wants logits: a row for each of those tokens, or one row if it has pooled."""
        ...


@runtime_checkable
class CopiesBlocks(Protocol):
    """A Runner whose cache can be copied out and in. `kind` is FULL, WINDOW or RECURRENT."""

    @property
    def cache_version(self) -> object:
        """Its `repr` covers all that a block's bits depend on, but for the model's files, its settings and the key."""
        ...

    def read_block(self, kind: int, block_id: int) -> bytes:
        """May be called during a step."""
        ...

    def write_block(self, kind: int, block_id: int, data: bytes) -> None: ...


@runtime_checkable
class GrowsCaches(Protocol):
    """A Runner that allocates each sequence's cache as it runs, and learns from the next batch that one has ended."""

    def free_caches(self) -> None:
        """Every sequence has ended, so no next batch is due. May be called during a step."""
        ...


def adapter_spans(batch: Sequence[Chunk]) -> list[tuple[Any, slice]]:
    """Each span of consecutive rows that share a LoRA adapter, with that adapter's packed weights."""
    return _spans((chunk.adapter, len(chunk.token_ids)) for chunk in batch)


def logit_spans(batch: Sequence[Chunk], rows: slice = slice(None)) -> list[tuple[Any, slice]]:
    """As `adapter_spans`, within that slice of the batch's logits."""
    return _spans([(chunk.adapter, 1) for chunk in batch for _ in range(chunk.num_logits)][rows])


def given_rows(batch: Sequence[Chunk], size: int) -> Iterator[tuple[Any, Any, Any]]:
    """For each chunk that has GivenRows: their rows in the batch, and their two arrays, with None for an empty one."""
    first_row = 0
    for chunk in batch:
        if given := chunk.given:
            positions = np.asarray(given.positions)
            own = slice(*positions.searchsorted([chunk.start, chunk.end]))
            embeddings, additions = (
                np.frombuffer(data, np.float32).reshape(len(positions), *shape)[own] if data else None
                for data, shape in ((given.embeddings, (size,)), (given.additions, (-1, size)))
            )
            yield first_row + positions[own] - chunk.start, embeddings, additions
        first_row += len(chunk.token_ids)


def _spans(runs: Iterable[tuple[Adapter | None, int]]) -> list[tuple[Any, slice]]:
    spans, first = [], 0
    for adapter, own in groupby(runs, key=lambda run: run[0]):
        end = first + sum(num_rows for _, num_rows in own)
        spans += [(adapter.packed, slice(first, end))] if adapter else []
        first = end
    return spans


def bounded_batches(batch: Sequence[Chunk], max_rows: int = MAX_LOGIT_ROWS) -> Iterator[list[Chunk]]:
    """Splits a batch into batches that each need at most `max_rows` of logits, to be run in order."""
    part: list[Chunk] = []
    room = max_rows
    for chunk in batch:
        while (surplus := chunk.num_logits - room) > 0:
            if length := len(chunk.token_ids) - surplus:
                part.append(chunk.part(0, length, room))
            yield part
            part, room = [], max_rows
            chunk = chunk.part(length, len(chunk.token_ids), surplus)
        part.append(chunk)
        room -= chunk.num_logits
    yield part
