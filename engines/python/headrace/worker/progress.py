"""What a Chunk says of how it came about. The frontend keeps these end to end, for a worker that takes the job up."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from headrace.contracts.errors import GenerationError
from headrace.contracts.events import Event, PromptRead, RequestFailed, TokenSampled
from headrace.contracts.request import Request

_OF_THE_MODEL = re.compile(r"(config|tokenizer)\.json$|\.(safetensors|bin|onnx|onnx_data|data|model|jinja)$")
_KINDS: list[type[Event]] = [PromptRead, TokenSampled, RequestFailed]


def mark_of_weights(weights: Path) -> bytes:
    """Changes when a file of the model is written again, but not for a log that lies beside them."""
    files = (
        [weights]
        if weights.is_file()
        else sorted(each for each in weights.iterdir() if each.is_file() and _OF_THE_MODEL.search(each.name))
    )
    return hashlib.sha256(repr([(e.name, e.stat().st_size, _version_of(e)) for e in files]).encode()).digest()


def _version_of(file: Path) -> str | int:
    """The Hub's cache names a file for its contents, which holds on every machine that has downloaded it."""
    return blob.name if (blob := file.resolve()).parent.name == "blobs" else file.stat().st_mtime_ns


def opening(weights_mark: bytes, request: Request) -> bytes:
    """The first record. It stands for all but the Submit that the answer depends on."""
    adapters = [each and each.key for each in request.adapters]
    return hashlib.sha256(weights_mark + repr((adapters, request.max_tokens)).encode()).digest()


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
