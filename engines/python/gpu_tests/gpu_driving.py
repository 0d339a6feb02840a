"""Drives the GPU's path, with nothing of the worker."""

import random

import torch

from headrace.backends import load_runner
from headrace.contracts.events import TokenSampled
from headrace.contracts.plan import LoadPlan, Share
from headrace.contracts.runner import Chunk
from headrace.contracts.settings import Setting, Settings
from headrace.engine.engine import Engine


def settings_of(**options):
    return Settings(Setting(f"option.{key}", str(value), "test") for key, value in options.items())


def load(folder, device, backend="native", num_ranks=1, **options):
    share = Share(1, 1 << 30, 0.5, str(device), num_ranks=num_ranks)
    plan = LoadPlan(str(folder), backend, options.get("quantize"), share)
    defaults = {"dtype": "fp32", "max_rolling_batch_size": 9, "enforce_eager": device.type == "cpu"}
    return load_runner(plan, settings_of(**defaults | options))


def random_ids(count, seed=0):
    return random.Random(seed).choices(range(2, 258), k=count)


def logits_of(runner, token_ids, lengths, adapter=None):
    """Every position's logits, from chunks of the given lengths, in blocks that run backwards."""
    blocks, slices, start = list(range(-(-len(token_ids) // 16)))[::-1], [], 0
    for length in lengths:
        saved = [(start + length, 0)] if runner.capabilities.states.num_blocks else []
        chunk = Chunk(
            token_ids[start : start + length],
            start,
            blocks,
            length,
            adapter=adapter,
            saved_states=saved,
        )
        slices += [rows.float().cpu().clone() for rows in runner.run([chunk])]
        start += length
    return torch.cat(slices)


def generate(runner, *requests):
    """The token ids of each request."""
    engine, tokens = Engine(runner), {each.id: [] for each in requests}
    for request in requests:
        engine.add(request)
    while not engine.is_idle:
        for event in engine.step():
            tokens[event.request_id] += [event.token.id] if isinstance(event, TokenSampled) else []
    return list(tokens.values())
