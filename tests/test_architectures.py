"""Architectures that have no small real model to serve, as random ones through the real server."""

import pytest
import torch

from driving import random_ids
from harness import TEXT, Server
from tiny_models import reference_logits, save_model

MODELS = {"mistral": {"sliding_window": 45}, "qwen2": {}, "qwen3": {"head_dim": 24}, "bloom": {}}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("architectures")
    return {name: save_model(root / name, name, **overrides) for name, overrides in MODELS.items()}


@pytest.fixture(scope="module")
def server(folders):
    with Server([*folders.values(), "-o", "option.dtype=fp32"]) as server:
        yield server.ready()


@pytest.mark.parametrize("name", MODELS)
def test_served_logprobs_are_those_of_transformers(server, folders, name):
    token_ids = random_ids(150)
    answer = server.json(TEXT, model=name, prompt=token_ids, echo=True, logprobs=0, max_tokens=1, temperature=0)
    rows = torch.tensor(reference_logits(folders[name], token_ids)).log_softmax(-1)
    expected = [*rows[range(149), token_ids[1:]].tolist(), float(rows[-1].max())]
    assert answer["choices"][0]["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=1e-3)
