"""The messages between frontend and worker: a 4-byte big-endian length, then a MessagePack map with a `type`."""

import os
from typing import Any, BinaryIO, Literal

import msgspec

from headrace.contracts.plan import Device, ModelPlan, PoolPlan
from headrace.contracts.settings import Setting
from headrace.contracts.stopwatch import Phases
from headrace.dialects.call import HttpCall
from headrace.planning.machine import resident_bytes

PROTOCOL_VERSION = 9
HEARTBEAT_SECONDS = 0.25
NODE_VARIABLE = "HEADRACE_NODE"  # Set for a worker on a cluster.

AdapterAction = Literal["REGISTER", "UPDATE", "UNREGISTER"]


class Frame(msgspec.Struct, frozen=True, tag=True):
    pass


class Prepare(Frame, frozen=True):
    """Asks a short-lived process for the plans. serving.properties overrides `defaults`, but not `overrides`."""

    protocol_version: int
    model_name: str
    url: str
    defaults: list[Setting]
    overrides: list[Setting]
    num_models: int  # How many models share this server.


class Load(Frame, frozen=True):
    protocol_version: int
    model_name: str
    model_version: str | None
    plan: ModelPlan
    device: Device
    num_workers: int  # The model's maximum number of workers.
    place: int  # This worker's index, from 0, unique among the model's running workers.
    max_model_len: int | None = None  # The context length of the model's running workers, which must be matched.
    granted_bytes: int | None = None  # What other models' workers leave of the main memory. None if there are none.


class Submit(Frame, frozen=True):
    request_id: int
    route: str
    query: str
    headers: dict[str, str]
    body: bytes
    seed: int  # Used if the request gives no seed.
    answer_id: str
    received_millis: int  # Unix time.
    progress: bytes = b""  # The replay log from workers that died while running this request.
    key_name: str = ""  # The name of the request's API key.
    history: bytes = b""  # What the frontend kept of the response that this request continues.

    @property
    def submits(self) -> "list[Submit]":
        return [self]

    def call(self, model_name: str) -> HttpCall:
        created = self.received_millis // 1000
        return HttpCall(
            self.route, self.query, self.headers, self.body, model_name, self.answer_id, created, self.history
        )


class Batch(Frame, frozen=True):
    submits: list[Submit]


class Cancel(Frame, frozen=True):
    request_id: int


class ChangeAdapter(Frame, frozen=True):
    """May come to a full worker. The frontend sends no second change until AdapterChanged has answered the first."""

    action: AdapterAction
    name: str
    src: str  # The adapter's folder.
    options: dict[str, str]  # The management request's other parameters, which only a handler reads.


class LimitCache(Frame, frozen=True):
    """Only for a worker that reports `cache_bytes`. Its KV cache must not grow past this size."""

    num_bytes: int


class Prepared(Frame, frozen=True):
    plan: ModelPlan
    pool: PoolPlan


class Ready(Frame, frozen=True):
    capacity: int  # The frontend submits no more requests than this at a time.
    max_model_len: int | None
    batch_size: int = 1  # How many requests the frontend gathers into a Batch, if they come in time.
    is_serial: bool = False  # The worker gets no more requests until all that it holds have ended.
    repeats: bool = False  # No user code runs, so after a crash another worker may replay the requests.
    beats: bool = False  # The worker sends Heartbeats even while busy, so silence means that it is frozen.
    pid: int = msgspec.field(default_factory=os.getpid)
    node: str | None = os.environ.get(NODE_VARIABLE)
    resident_bytes: int = msgspec.field(default_factory=resident_bytes)
    cache_bytes: int = 0  # As in a Heartbeat.


class LoadFailed(Frame, frozen=True):
    message: str
    cause: str  # MISSING, MEMORY or OTHER.


class Head(Frame, frozen=True):
    """A response's status and headers. The frontend holds them until the first bytes, so a later Head may win."""

    request_id: int
    status: int
    reason: str  # Empty for the standard reason phrase.
    headers: dict[str, str]
    is_stream: bool = False  # If not, the body is one BodyPart.
    abort: bytes = b""  # The event that ends an open stream if this worker dies, or if this Head is a late refusal.
    keep_alive: bytes = b""  # The bytes that the frontend sends while a stream is silent.


class BodyPart(Frame, frozen=True):
    request_id: int
    data: bytes  # A BodyPart with no data may come before the Head.
    progress: bytes = b""  # New records for the replay log: see replay_log.py.
    num_tokens: int = 0  # Generated since the last BodyPart, whether or not `data` shows them yet.
    history: bytes = b""  # For the frontend to keep, in case a later request continues this one.


class End(Frame, frozen=True):
    """Sent exactly once for each Submit, cancelled or not."""

    request_id: int
    num_prompt_tokens: int
    num_cached_tokens: int
    phases: Phases
    late_status: int | None = None  # The status of a failure that came after the Head.


class Heartbeat(Frame, frozen=True):
    num_steps: int  # While this rises, the worker is not stuck.
    num_running: int = 0
    num_waiting: int = 0
    num_used_blocks: int = 0
    num_blocks: int = 0
    num_preemptions: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    cache_bytes: int = 0  # The main memory that the KV cache cannot give up.


class AdapterChanged(Frame, frozen=True):
    status: int  # An HTTP status. From 300 up, the change was refused.
    message: str


class Follow(Frame, frozen=True):
    """Another rank's first frame. The frames from here on pass between ranks, and never reach the frontend."""

    load: Load
    rank: int


class Float32Array(msgspec.Struct, frozen=True):
    shape: tuple[int, ...]
    data: bytearray  # Row-major.


class AdapterWeights(msgspec.Struct, frozen=True):
    number: int  # Stands for the adapter in a RunBatch's chunks.
    tuning: dict[str, dict[str, Float32Array]] | None  # By layer and role. None frees the adapter.


class RunBatch(Frame, frozen=True):
    chunks: msgspec.Raw  # list[Chunk]. Importing Chunk here would load NumPy before its thread count is set.
    adapters: list[AdapterWeights]  # The adapters that were added or freed since the last step.


class Invoke(Frame, frozen=True):
    """A call of the handler."""

    call_id: int
    function_name: str | None
    properties: dict[str, Any]
    keys: list[str | None]
    values: list[bytearray]


class Advance(Frame, frozen=True):
    """The stage that rank 0 has reached in a call of the handler."""

    call_id: int
    stage: Literal["returned", "next", "close", "finalize"]


class OrderDone(Frame, frozen=True):
    """A rank's acknowledgement to rank 0: one for each Order, in order."""


Order = RunBatch | Invoke | Advance
FromRank = Ready | LoadFailed | OrderDone
Work = Submit | Batch | Cancel | ChangeAdapter
ToWorker = Prepare | Load | Work | LimitCache
FromWorker = Prepared | Ready | LoadFailed | Head | BodyPart | End | Heartbeat | AdapterChanged


def encode(frame: Frame) -> bytes:
    payload = msgspec.msgpack.encode(frame)
    return len(payload).to_bytes(4, "big") + payload


def read(stream: BinaryIO, kinds: Any) -> Any:
    """The next frame, which must be one of the union `kinds`. None once the stream has closed."""
    prefix = stream.read(4)
    length = int.from_bytes(prefix, "big")
    payload = stream.read(length)
    return msgspec.msgpack.decode(payload, type=kinds) if len(prefix) == 4 and len(payload) == length else None
