"""The messages between frontend and worker: a 4-byte big-endian length, then a MessagePack map with a `type`."""

from typing import Any, BinaryIO

import msgspec

from headrace.contracts.plan import LoadPlan
from headrace.contracts.settings import Setting

PROTOCOL_VERSION = 1


class Frame(msgspec.Struct, frozen=True, tag=True):
    pass


class Prepare(Frame, frozen=True):
    """Asks a process of its own for the plan that every worker will load."""

    protocol_version: int
    model_dir: str | None
    settings: list[Setting]
    num_workers: int
    num_models: int  # On this server.


class Load(Frame, frozen=True):
    protocol_version: int
    model_name: str
    settings: list[Setting]
    plan: LoadPlan


class Submit(Frame, frozen=True):
    request_id: int
    route: str
    query: dict[str, str]
    headers: dict[str, str]
    body: bytes
    seed: int  # Used if the request names none.
    answer_id: str
    created: int


class Cancel(Frame, frozen=True):
    request_id: int


class Prepared(Frame, frozen=True):
    plan: LoadPlan


class Ready(Frame, frozen=True):
    capacity: int  # The frontend submits no more requests than this at a time.
    max_model_len: int


class LoadFailed(Frame, frozen=True):
    message: str


class Head(Frame, frozen=True):
    request_id: int
    status: int
    headers: dict[str, str]
    abort: bytes  # What the frontend ends the stream with if this worker dies.


class Chunk(Frame, frozen=True):
    request_id: int
    data: bytes


class End(Frame, frozen=True):
    """Sent exactly once for each Submit, cancelled or not."""

    request_id: int
    num_prompt_tokens: int
    num_cached_tokens: int
    num_generated_tokens: int


class Heartbeat(Frame, frozen=True):
    num_steps: int
    num_running: int
    num_waiting: int
    num_used_blocks: int
    num_blocks: int
    num_preemptions: int


ToWorker = Prepare | Load | Submit | Cancel
FromWorker = Prepared | Ready | LoadFailed | Head | Chunk | End | Heartbeat


def encode(frame: Frame) -> bytes:
    payload = msgspec.msgpack.encode(frame)
    return len(payload).to_bytes(4, "big") + payload


def read(stream: BinaryIO, kinds: Any) -> Any:
    """The next frame, which must be one of the union `kinds`. None once the stream has closed."""
    prefix = stream.read(4)
    length = int.from_bytes(prefix, "big")
    payload = stream.read(length)
    return msgspec.msgpack.decode(payload, type=kinds) if len(prefix) == 4 and len(payload) == length else None
