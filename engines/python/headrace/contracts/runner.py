"""What a backend gives the engine: something that turns a batch of tokens into logits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from headrace.contracts.adapter import Adapter
from headrace.contracts.cache import PoolSize
from headrace.contracts.tokenizer import Tokenizer

Logits = NDArray[np.float32]

MAX_LOGIT_ROWS = 64
"""The most rows in one slice of logits, unless a GPU has more sequences. A whole prompt's would take gigabytes."""

_NO_BLOCKS = PoolSize()


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one sequence. The keys and values before `start` are in its blocks already."""

    token_ids: Sequence[int]
    start: int
    block_ids: Sequence[int]
    num_logits: int  # Logits are wanted for this many of the last tokens.
    source: Sequence[int] = ()  # What the encoder reads, if the model has one.
    adapter: Adapter | None = None  # Only for a Runner that is Adaptable.
    window_block_ids: Sequence[int] = ()  # Its blocks in the window group, if they are not `block_ids`.
    state_id: int = 0  # The block with the recurrent state at `start`, unless that is 0.
    saved_states: Sequence[tuple[int, int]] = ()  # Rising positions up to `end`, each with the block for its state.

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


@dataclass(frozen=True, slots=True)
class Capabilities:
    """What the scheduler may ask of a Runner.

    A Runner with fixed slots has one block for each slot, of `max_model_len` tokens, and shares none.
    A Runner that shares blocks must store all of a step's keys in a layer before it attends in that layer,
    because a chunk may read blocks that an earlier chunk of the same batch fills.
    """

    max_model_len: int
    max_sequences: int
    max_step_tokens: int  # A prompt that cannot be split may pass this, as the only prompt of its step.
    num_blocks: int
    block_size: int
    shares_blocks: bool
    max_idle_blocks: int = 0  # No more memory is touched while this many blocks hold only old prefixes.
    window: int = 0  # If some layers have a sliding window.
    window_blocks: PoolSize = _NO_BLOCKS
    states: PoolSize = _NO_BLOCKS  # If some layers are recurrent.
    splits_prompts: bool = True
    mixes_prompts_with_decoding: bool = True
    scores_prompts: bool = True
    decoder_prompt: tuple[int, ...] = ()  # If the model has an encoder, that reads the prompt, and answers start so.
    max_draft_tokens: int = 0  # For a Runner that may be given tokens which are later taken back.
    num_idle_threads: int = 1  # How many the sampler may use between steps, when they would compete with nothing.
    logits_device: str | None = None  # If set, the logits are PyTorch's tensors there, and stay there.


class Runner(Protocol):
    tokenizer: Tokenizer
    capabilities: Capabilities
    vocab_size: int

    def run(self, batch: Sequence[Chunk]) -> Iterator[Any]:
        """Stores the batch's keys and values, and yields the wanted logits in order, as [rows, vocab_size] slices.

        The caller drains the iterator, and is done with each slice before it asks for the next.
        If prompts mix with decoding, every sequence that has begun is in every batch: one that is absent has ended.
        """
        ...


def adapter_spans(batch: Sequence[Chunk]) -> list[tuple[Any, slice]]:
    """Each run of rows that are under one adapter, with that adapter as the Runner packed it."""
    spans, first = [], 0
    for adapter, chunks in groupby(batch, key=lambda chunk: chunk.adapter):
        end = first + sum(len(chunk.token_ids) for chunk in chunks)
        spans += [(adapter.packed, slice(first, end))] if adapter else []
        first = end
    return spans


def bounded_batches(batch: Sequence[Chunk], max_rows: int = MAX_LOGIT_ROWS) -> Iterator[list[Chunk]]:
    """Cuts a batch into batches that each want at most `max_rows` of logits, to be run in order."""
    part: list[Chunk] = []
    room = max_rows
    for chunk in batch:
        while (surplus := chunk.num_logits - room) > 0:
            if length := len(chunk.token_ids) - surplus:
                part.append(replace(chunk, token_ids=chunk.token_ids[:length], num_logits=room))
            yield part
            part, room = [], max_rows
            chunk = replace(chunk, token_ids=chunk.token_ids[length:], start=chunk.start + length, num_logits=surplus)
        part.append(chunk)
        room -= chunk.num_logits
    yield part
