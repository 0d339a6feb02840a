"""The replay log: what each BodyPart carries, so that another worker can resume its request."""

import hashlib
from collections.abc import Iterator

import msgspec

from headrace.contracts.errors import GenerationError
from headrace.contracts.events import Event, PrefillDone, RequestFailed, TokenSampled
from headrace.contracts.request import Request

_KINDS: list[type[Event]] = [PrefillDone, TokenSampled, RequestFailed]


def opening(model_identity: bytes, request: Request) -> bytes:
    """The first record. It stands for all but the Submit that the answer depends on."""
    adapters = [each and each.key for each in request.adapters]
    return hashlib.sha256(model_identity + repr((adapters, request.max_tokens)).encode()).digest()


def record_of(event: Event) -> bytes:
    data = msgspec.msgpack.encode(event)
    return bytes([_KINDS.index(type(event))]) + len(data).to_bytes(4, "big") + data


def read_events(progress: bytes, expected_opening: bytes) -> Iterator[Event]:
    if not progress.startswith(expected_opening):
        raise GenerationError("The worker stopped, and the model has changed since the answer began.")
    place = len(expected_opening)
    while place < len(progress):
        end = place + 5 + int.from_bytes(progress[place + 1 : place + 5], "big")
        yield msgspec.msgpack.decode(progress[place + 5 : end], type=_KINDS[progress[place]])
        place = end
