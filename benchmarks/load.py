"""The benchmarks' workload, which the load generator of `headrace bench` sends."""

import itertools
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from headrace.client import workload
from headrace.client.openai_api import Client
from headrace.client.workload import TEMPERATURE, Answer
from headrace.contracts.settings import Setting, Settings
from headrace.sources.weights import find_weights

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
NUM_PROMPT_TOKENS = NUM_NEW_TOKENS = 128
PRECISIONS = {"bf16": "none", "int8": "int8", "int4": "int4"}  # With their `option.quantize`.


_SEEDS = itertools.count()


def model_dir(model: str = MODEL) -> Path:
    return find_weights(None, Settings([Setting("option.model_id", model, "benchmark")]))


def make_prompts(count: int, length: int = NUM_PROMPT_TOKENS) -> list[list[int]]:
    """Random ids, so that no two prompts share a prefix that a cache could use."""
    generator = random.Random(next(_SEEDS))
    return [[generator.randrange(100, 49_000) for _ in range(length)] for _ in range(count)]


def measure_throughput(
    port: int,
    prompts: list[list[int]],
    num_streams: int,
    num_tokens: int = NUM_NEW_TOKENS,
    temperature: float = TEMPERATURE,
    extras: Sequence[Mapping[str, Any]] = ({},),
) -> float:
    """Output tokens a second, from the first request to the last byte, prefill included.

    The requests take more fields from `extras`, in turn.
    """

    bodies = [_body(prompt, num_tokens, temperature, extra) for prompt, extra in zip(prompts, itertools.cycle(extras))]
    result = workload.run(_client(port), "completions", bodies, num_streams)
    if result.errors or any(answer.num_tokens != num_tokens for answer in result.answers):
        raise RuntimeError(f"Not every answer has {num_tokens} tokens. {result.errors[:1]}")
    return result.tokens_per_second


def complete(port: int, prompt: list[int], num_tokens: int, temperature: float = TEMPERATURE, **extra: Any) -> Answer:
    answer = workload.send(_client(port), "completions", _body(prompt, num_tokens, temperature, extra))
    if answer.num_tokens != num_tokens:
        raise RuntimeError(f"The answer has {answer.num_tokens} tokens, not {num_tokens}.")
    return answer


def _body(prompt: list[int], num_tokens: int, temperature: float, extra: Mapping[str, Any]) -> dict[str, Any]:
    return {"prompt": prompt, **workload.parameters(num_tokens), "temperature": temperature, **extra}


def _client(port: int) -> Client:
    return Client(f"http://127.0.0.1:{port}")
