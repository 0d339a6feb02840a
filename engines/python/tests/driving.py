"""Drives runners and engines in tests."""

import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np

from headrace.backends import load_runner
from headrace.contracts.events import TokenSampled
from headrace.contracts.runner import Chunk
from headrace.contracts.settings import Setting, Settings
from headrace.engine.engine import Engine
from headrace.planning.machine import share_out
from headrace.planning.notes import Notes
from headrace.planning.planner import plan_load, resolve_model
from headrace.text.generator import Generator
from headrace.worker.protocol.frames import Head, Submit
from headrace.worker.services.built_in import load_model
from headrace.worker.services.formatting import unformatted
from headrace.worker.services.jobs import Jobs


def settings_of(**options):
    return Settings(Setting(f"option.{key}", str(value), "test") for key, value in options.items())


def load(source, **options):
    is_folder = isinstance(source, Path) and not source.is_file()
    settings = settings_of(**options) if is_folder else settings_of(model_id=source, **options)
    model = resolve_model(source if is_folder else None, settings, Notes())
    return load_runner(plan_load(model, share_out(settings)).load, settings)


def load_task(folder, **options):
    """With a formatter, so that PyTorch stays importable."""
    settings = settings_of(**options)
    return load_model(folder, "m", settings, share_out(settings), unformatted)


def ask(predictions, body, route="/invocations"):
    status, data = responses_of(predictions.answer([submit_of(body, route=route)]))[1]
    return status, json.loads(data)


def engine_of(runner):
    return Engine(runner)


def random_ids(count, seed=0):
    return random.Random(seed).choices(range(2, 258), k=count)


IDS, CHUNKS = random_ids(150), [70, 1, 1, 37, 41]


def logits_of(runner, token_ids, lengths=None, adapter=None):
    """Every position's logits, from chunks of the given lengths, in blocks that run backwards."""
    blocks = list(range(-(-len(token_ids) // runner.capabilities.block_size)))[::-1]
    slices, start, has_state = [], 0, bool(runner.capabilities.states.num_blocks)
    for length in lengths or [len(token_ids)]:
        chunk = Chunk(token_ids[start : start + length], start, blocks, length, adapter=adapter)
        slices += [rows.copy() for rows in runner.run([replace(chunk, saved_states=[(chunk.end, 0)] * has_state)])]
        start += length
    return np.concatenate(slices)


def assert_native_logits(folder, expected, **options):
    """For `IDS`, in float32, over chunks that mix prefill and decoding."""
    from headrace.backends.native.cpu.runner import CpuRunner

    runner = load(folder, dtype="fp32", **options)
    assert isinstance(runner, CpuRunner)
    np.testing.assert_allclose(logits_of(runner, IDS, CHUNKS), expected, atol=3e-4)


def run(engine, *requests):
    """The events of each request, in order."""
    events = {request.id: [] for request in requests}
    for request in requests:
        engine.add(request)
    while not engine.is_idle:
        for event in engine.step():
            events[event.request_id].append(event)
    return list(events.values())


def submit_of(body, request_id=1, route="/invocations", headers=None):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return Submit(request_id, route, "", headers or {}, data, 1, "id", 2000)


def responses_of(frames):
    """The status and the body of each request, by its id."""
    bodies = {frame.request_id: b"" for frame in frames}
    for frame in frames:
        bodies[frame.request_id] += getattr(frame, "data", b"")
    return {head.request_id: (head.status, bodies[head.request_id]) for head in frames if isinstance(head, Head)}


def respond(runner, settings, body, formatter=unformatted):
    """What the generation service would send."""
    jobs = Jobs(Generator(runner, settings), "tiny", settings, formatter)
    frames = jobs.start([jobs.parse(submit_of(body))])
    while not jobs.is_idle:
        frames += jobs.step()
    return responses_of(frames)[1]


def tokens_of(events, choice=0):
    return [event.token for event in events if isinstance(event, TokenSampled) and event.choice == choice]
