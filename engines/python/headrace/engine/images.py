"""Works out what a prompt's images mean for each chunk of it."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from headrace.contracts.image import PromptImage
from headrace.contracts.runner import GivenRows


def chunk_fields(images: Sequence[PromptImage], start: int, end: int) -> dict[str, Any]:
    """The fields of the Chunk from `start` to `end`, which must not end inside one of `bidirectional_spans`."""
    fields: dict[str, Any] = {}
    if images[0].rope_offsets is not None:
        fields["rope_positions"] = _rope_positions(images, start, end)
    parts = [(image, slice(*image.positions.searchsorted([start, end]))) for image in _within(images, start, end)]
    if positions := [position for image, own in parts for position in image.positions[own].tolist()]:
        features = np.concatenate([image.features[own] for image, own in parts])
        fields["given"] = GivenRows(positions, features[:, 0].tobytes(), features[:, 1:].tobytes())
    if spans := [*bidirectional_spans(images, start, end)]:
        last_seen = np.arange(start, end)
        for span in spans:
            last_seen[max(0, span.start - start) : span.stop - start] = span.stop - 1
        for group, name in enumerate(("last_seen", "window_last_seen")):
            fields[name] = last_seen.tolist() if any(image.is_bidirectional[group] for image in images) else ()
    return fields


def bidirectional_spans(images: Sequence[PromptImage], start: int, end: int) -> Iterator[range]:
    """The runs of tokens that see each other, and so must be computed in one step, that overlap those positions."""
    for image in (image for image in _within(images, start, end) if any(image.is_bidirectional)):
        for run in np.split(image.positions, np.flatnonzero(np.diff(image.positions) > 1) + 1):
            if run[0] < end and start <= run[-1]:
                yield range(run[0], run[-1] + 1)


def block_digest(images: Sequence[PromptImage], start: int, end: int) -> bytes:
    """What a block's key needs beside its tokens, which are the same for any two images of one size."""
    return b"".join(image.features_digest + image.start.to_bytes(8, "little") for image in _within(images, start, end))


def _within(images: Sequence[PromptImage], start: int, end: int) -> list[PromptImage]:
    return [image for image in images if image.start < end and start < image.end]


def _rope_positions(images: Sequence[PromptImage], start: int, end: int) -> list[list[int]]:
    """An image takes fewer positions than it has tokens, so each shifts all that follows it."""
    own = np.arange(start, end)
    positions, shift = own[:, None].repeat(3, 1), 0
    for image in images:
        assert image.rope_offsets is not None
        is_inside = (image.start <= own) & (own < image.end)
        positions[is_inside] = image.start + shift + image.rope_offsets[own[is_inside] - image.start]
        shift += int(image.rope_offsets[-1, 0]) - (image.end - image.start)
        positions[own >= image.end] = own[own >= image.end, None] + shift
    return list(positions.tolist())
