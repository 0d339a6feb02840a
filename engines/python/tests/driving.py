"""Drives runners and engines in tests."""

import random
from pathlib import Path

import numpy as np

from headrace.backends import load_runner
from headrace.backends.prepare import prepare
from headrace.contracts.events import TokenSampled
from headrace.contracts.runner import Chunk
from headrace.contracts.settings import Setting, Settings
from headrace.engine.engine import Engine
from headrace.engine.sampler import Sampler


def settings_of(**options):
    return Settings(Setting(f"option.{key}", str(value), "test") for key, value in options.items())


def load(source, **options):
    settings = settings_of(**options) if isinstance(source, Path) else settings_of(model_id=source, **options)
    return load_runner(prepare(source if isinstance(source, Path) else None, settings, 1), settings)


def engine_of(runner):
    return Engine(runner, Sampler(runner.vocab_size))


def random_ids(count, seed=0):
    return random.Random(seed).choices(range(2, 258), k=count)


def logits_of(runner, token_ids, lengths=None):
    """Every position's logits, from chunks of the given lengths, in blocks that run backwards."""
    blocks = list(range(-(-len(token_ids) // runner.capabilities.block_size)))[::-1]
    slices, start = [], 0
    for length in lengths or [len(token_ids)]:
        slices += [
            rows.copy() for rows in runner.run([Chunk(token_ids[start : start + length], start, blocks, length)])
        ]
        start += length
    return np.concatenate(slices)


def run(engine, *requests):
    """The events of each request, in order."""
    events = {request.id: [] for request in requests}
    for request in requests:
        engine.add(request)
    while not engine.is_idle:
        for event in engine.step():
            events[event.request_id].append(event)
    return list(events.values())


def tokens_of(events, choice=0):
    return [event.token for event in events if isinstance(event, TokenSampled) and event.choice == choice]
