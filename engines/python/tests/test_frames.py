import io
import json
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import msgspec
import numpy as np
import pytest

from headrace.contracts.plan import Device, MemoryPlan, ModelPlan, PoolPlan
from headrace.contracts.settings import Setting
from headrace.contracts.stopwatch import Phases
from headrace.worker.protocol import frames
from headrace.worker.tensor_parallel import runner

SAMPLES = Path(__file__).parents[3] / "tests/samples/frames.json"
SETTINGS = [Setting("option.model_id", "modèle", "serving.properties")]
PLAN = ModelPlan("/models/tiny", SETTINGS, 8_000_000_000, 3, 2)
DEVICE = Device("gpu", (2, 3))
SUBMIT = frames.Submit(
    5_000_000_000,
    "/invocations",
    "a=%20",
    {"Accept": "*/*"},
    b"\xff{}",
    -(2**63),
    "a1",
    1700000000,
    b"p",
    "alice",
    b"h",
)
FRAMES = [
    frames.Prepare(9, "tiny", "s3://models/tiny", SETTINGS, [], 3),
    frames.Load(9, "tiny", None, PLAN, DEVICE, 2, 1, 4096, 5_000_000_000),
    SUBMIT,
    frames.Batch([SUBMIT]),
    frames.Cancel(7),
    frames.ChangeAdapter("UPDATE", "a", "/adapters/a", {"pin": "true"}),
    frames.LimitCache(5_000_000_000),
    frames.Prepared(
        PLAN,
        PoolPlan(
            "python",
            {"A": "1"},
            [DEVICE],
            1,
            2,
            3,
            None,
            4,
            5,
            6,
            7,
            8,
            9,
            None,
            ["b"],
            {"a": "/adapters/a"},
            ["/embed"],
            True,
            {"max_best_of": 2},
            True,
            MemoryPlan(-1, 2, 3),
        ),
    ),
    frames.Ready(32, None, 4, True, True, False, 4321, "10.0.0.2", 5_000_000_000, 6),
    frames.LoadFailed("No such 🦒", "MISSING"),
    frames.Head(7, 200, "Fine", {"content-type": "text/event-stream"}, True, b"lost\n", b":\n\n"),
    frames.BodyPart(7, b"\x00\xff", b"p", 1, b"h"),
    frames.End(7, 300, 256, Phases(0.25, 1.5, 3.0, 0.125), 424),
    frames.Heartbeat(5_000_000_000, 1, 2, 3, 4, 5, 6, 7, 8),
    frames.AdapterChanged(424, "No such weights"),
]
ANY_FRAME = frames.ToWorker | frames.FromWorker


@pytest.mark.parametrize("frame", FRAMES, ids=lambda frame: type(frame).__name__)
def test_a_frame_has_the_bytes_that_java_is_tested_on(frame):
    sample = bytes.fromhex(json.loads(SAMPLES.read_bytes())[type(frame).__name__])
    assert frames.encode(frame) == sample
    assert frames.read(io.BytesIO(sample), ANY_FRAME) == frame


def test_an_adapters_weights_reach_another_rank_unchanged(monkeypatch):
    packed, orders = [], []
    shard = SimpleNamespace(tokenizer=None, capabilities=None, vocab_size=0, pack_adapter=packed.append, run=iter)
    monkeypatch.setattr(runner, "_load_shard", lambda *_: shard)
    ranks = SimpleNamespace(wait_for_followers=lambda: True, tell=orders.append)
    leader = runner.LeadingRunner(SimpleNamespace(backend="native"), None, ranks)
    a = np.arange(6, dtype=np.float32).reshape(2, 3)
    adapter = leader.pack_adapter({"q_proj": {"a": a, "b": a.T}})
    leader.run([])
    del adapter
    leader.run([])
    follower = runner.following_service(None, None)
    for order in orders:
        follower._execute(frames.read(io.BytesIO(frames.encode(order)), frames.Order))
    assert orders[1].adapters == [frames.AdapterWeights(0, None)]
    for received, sent in zip(packed[1]["q_proj"].values(), (a, a.T), strict=True):
        np.testing.assert_array_equal(received, sent, strict=True)


def test_every_kind_of_frame_has_a_sample():
    assert {type(frame) for frame in FRAMES} == set(get_args(ANY_FRAME))


def test_a_stream_that_closes_inside_a_frame_has_ended():
    data = frames.encode(frames.Cancel(7))
    assert [frames.read(io.BytesIO(data[:cut]), frames.ToWorker) for cut in range(len(data))] == [None] * len(data)


def test_a_frame_of_the_other_direction_is_an_error():
    with pytest.raises(msgspec.ValidationError):
        frames.read(io.BytesIO(frames.encode(frames.Ready(1, 1))), frames.ToWorker)
