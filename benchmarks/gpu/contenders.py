"""`python -m benchmarks.gpu.contenders SHAPE CONTENDER STREAMS...`: prints a line of JSON as each rate is known."""

import itertools
import json
import random
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForCausalLM, GenerationConfig

from benchmarks.gpu.shapes import SHAPES, Shape
from headrace.backends.native.gpu.loader import load_on_gpu
from headrace.backends.sizing import context_length
from headrace.contracts.events import TokenSampled
from headrace.contracts.plan import LoadPlan, Share
from headrace.contracts.request import Request, Sampling
from headrace.contracts.runner import Chunk
from headrace.contracts.settings import Setting, Settings
from headrace.engine.engine import Engine
from headrace.kernels.bfloat16 import BFLOAT16
from headrace.models import build_model

Generate = Callable[[list[list[int]]], int]
"""Answers all the prompts, greedily, and returns the number of tokens."""

_ROUNDS = 3
_MIN_AGREEMENT = 0.9


class _InMemoryWeights:
    """Implements `StoredWeights` on a `transformers` model that is in bfloat16 and has no biases."""

    quantization: Mapping[str, Any] = {}
    num_bytes = 0

    def __init__(self, model: Any) -> None:
        self._tensors = model.state_dict()

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def float_type(self, name: str) -> np.dtype[Any]:
        return BFLOAT16

    def is_quantized(self, name: str) -> bool:
        return False

    def floats(self, name: str, *shape: int) -> NDArray[Any]:
        return cast(NDArray[Any], self._tensors[name].cpu().view(torch.uint16).numpy())

    table = floats

    def matrix(
        self, name: str, num_outputs: int, num_inputs: int, expert: int = 0, num_experts: int = 0
    ) -> tuple[NDArray[Any], None]:
        return self.floats(f"{name}.weight"), None


@contextmanager
def native(model: Any, shape: Shape, most_streams: int) -> Iterator[Generate]:
    prompt, device = _prompts(shape, 1)[0], str(model.device)
    expected = model(torch.tensor([prompt], device=device)).logits[0, -1].float()
    options: dict[str, object] = {
        "max_rolling_batch_size": most_streams,
        "max_model_len": shape.prompt_tokens + shape.output_tokens,
    }
    options |= {} if model.device.type == "cuda" else {"dtype": "fp16"}  # The interpreter cannot multiply bfloat16.
    settings = Settings(Setting(f"option.{key}", str(value), "benchmark") for key, value in options.items())
    with TemporaryDirectory() as no_files:
        plan = LoadPlan(no_files, "native", None, Share(1, 1 << 30, 0.5, device))
        native, length = build_model(model.config), context_length(model.config, settings)
        runner = load_on_gpu(native, length, _InMemoryWeights(model), cast(Any, None), plan, settings)
    (actual,) = runner.run([Chunk(prompt, 0, range(-(-len(prompt) // runner.capabilities.block_size)), 1)])
    if not (agreement := torch.cosine_similarity(actual[0].float(), expected, 0)) > _MIN_AGREEMENT:
        raise SystemExit(f"The logits are not those of transformers: their cosine is {agreement}")
    engine, request_ids = Engine(runner), itertools.count()

    def generate(prompts: list[list[int]]) -> int:
        for token_ids in prompts:
            engine.add(Request(next(request_ids), (tuple(token_ids),), (shape.output_tokens,), Sampling(temperature=0)))
        count = 0
        while not engine.is_idle:
            count += sum(isinstance(event, TokenSampled) for event in engine.step())
        return count

    yield generate


@contextmanager
def static(model: Any, shape: Shape, most_streams: int) -> Iterator[Generate]:
    """On a GPU, with a static cache, `transformers` compiles its decode step and uses CUDA graphs."""
    config = GenerationConfig(max_new_tokens=shape.output_tokens, cache_implementation="static", pad_token_id=0)

    def generate(prompts: list[list[int]]) -> int:
        ids = torch.tensor(prompts, device=model.device)
        answers = model.generate(ids, attention_mask=torch.ones_like(ids), generation_config=config).cpu()
        return int(answers.numel() - ids.numel())

    yield generate


@contextmanager
def batching(model: Any, shape: Shape, most_streams: int) -> Iterator[Generate]:
    from transformers import ContinuousBatchingConfig

    config = GenerationConfig(max_new_tokens=shape.output_tokens, eos_token_id=-1, pad_token_id=0)
    sizes = {} if model.device.type == "cuda" else {"num_blocks": 16, "max_batch_tokens": 64}
    options = {"generation_config": config, "continuous_batching_config": ContinuousBatchingConfig(**sizes)}
    with model.continuous_batching_context_manager(**options) as manager:
        print(f"Continuous batching attends with {model.config._attn_implementation}", file=sys.stderr)

        def generate(prompts: list[list[int]]) -> int:
            manager.add_requests(prompts, max_new_tokens=shape.output_tokens)
            return sum(len(manager.get_result().generated_tokens) for _ in prompts)

        yield generate


def _prompts(shape: Shape, count: int) -> list[list[int]]:
    """Fresh random prompts, so that no prefix cache has seen them."""
    return [random.choices(range(1, shape.vocab_size), k=shape.prompt_tokens) for _ in range(count)]


def main() -> None:
    shape, streams = SHAPES[sys.argv[1]], [int(word) for word in sys.argv[3:]]
    random.seed(0)
    torch.manual_seed(0)
    with torch.device("cuda:0" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(shape.config(), dtype=torch.bfloat16).eval().requires_grad_(False)
    contender = {"native": native, "generate": static, "batching": batching}[sys.argv[2]]
    with contender(model, shape, max(streams)) as generate:
        for count in streams:
            generate(_prompts(shape, count))
            rates = []
            for _ in range(_ROUNDS):
                prompts, begun = _prompts(shape, count), time.perf_counter()
                if (num_tokens := generate(prompts)) != count * shape.output_tokens:
                    raise SystemExit(f"{num_tokens} tokens came, not {count * shape.output_tokens}")
                rates.append(num_tokens / (time.perf_counter() - begun))
                print(json.dumps({"streams": count, "rate": median(rates)}), flush=True)


if __name__ == "__main__":
    main()
