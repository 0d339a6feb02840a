"""The replay log: what each BodyPart carries, so that another worker can resume its request."""

import hashlib
from collections.abc import Iterator

import msgspec

from headrace.contracts.errors import GenerationError
from headrace.contracts.events import Event, PrefillDone, RequestFailed, TokenSampled
from headrace.contracts.request import Request

_KINDS: list[type[Event]] = [PrefillDone, TokenSampled, RequestFailed]


def opening(model_identity: bytes, request: Request) -> bytes:
    """The first record: a digest of everything that the answer depends on, apart from the Submit."""
    adapters = [adapter and adapter.key for adapter in request.adapters]
    images = [image.digest for own in request.images for image in own]  # A URL may give another image the next time.
    return hashlib.sha256(model_identity + repr((adapters, images, request.max_tokens)).encode()).digest()


def record_of(event: Event) -> bytes:
    data = msgspec.msgpack.encode(event)
    return bytes([_KINDS.index(type(event))]) + len(data).to_bytes(4, "big") + data


def read_events(progress: bytes, expected_opening: bytes) -> Iterator[Event]:
    if not progress.startswith(expected_opening):
        raise GenerationError("The worker stopped, and the model or an image has changed since the answer began.")
    offset = len(expected_opening)
    while offset < len(progress):
        end = offset + 5 + int.from_bytes(progress[offset + 1 : offset + 5], "big")
        yield msgspec.msgpack.decode(progress[offset + 5 : end], type=_KINDS[progress[offset]])
        offset = end
