"""The workload, sent to any server that speaks OpenAI's completions."""

import http.client
import itertools
import json
import random
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from headrace.backends.weights import find_weights
from headrace.contracts.settings import Setting, Settings

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
NUM_PROMPT_TOKENS = NUM_NEW_TOKENS = 128
TEMPERATURE, TOP_P = 0.8, 0.95
PRECISIONS = {"bf16": "none", "int8": "int8", "int4": "int4"}  # With their `option.quantize`.


class Answer(NamedTuple):
    times: list[float]  # Of its events, in seconds from the request.
    token_ids: list[int]  # If the request asked for them.


def model_dir() -> Path:
    return find_weights(None, Settings([Setting("option.model_id", MODEL, "benchmark")]))


def make_prompts(count: int, seed: int, length: int = NUM_PROMPT_TOKENS) -> list[list[int]]:
    """Random ids, so that no two prompts share a prefix that a cache could use."""
    generator = random.Random(seed)
    return [[generator.randrange(100, 49_000) for _ in range(length)] for _ in range(count)]


def measure_throughput(
    port: int,
    prompts: list[list[int]],
    num_streams: int,
    num_tokens: int = NUM_NEW_TOKENS,
    temperature: float = TEMPERATURE,
    extras: Sequence[Mapping[str, Any]] = ({},),
) -> float:
    """Output tokens a second, from the first request to the last byte, reading of prompts included.

    The requests take more fields from `extras`, in turn.
    """

    def send(prompt: list[int], extra: Mapping[str, Any]) -> Answer:
        return complete(port, prompt, num_tokens, temperature, **extra)

    start = time.perf_counter()
    with ThreadPoolExecutor(num_streams) as clients:
        answers = list(clients.map(send, prompts, itertools.cycle(extras)))
    return len(answers) * num_tokens / (time.perf_counter() - start)


def complete(port: int, prompt: list[int], num_tokens: int, temperature: float = TEMPERATURE, **extra: Any) -> Answer:
    body = {"prompt": prompt, "max_tokens": num_tokens, "temperature": temperature, "top_p": TOP_P, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}, **extra}
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=1800)
    start = time.perf_counter()
    try:
        connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        lines = [(time.perf_counter() - start, line) for line in connection.getresponse()]
    finally:
        connection.close()
    events = {at: json.loads(line[6:]) for at, line in lines if line.startswith(b"data: {")}
    if not events or events[max(events)].get("usage", {}).get("completion_tokens") != num_tokens:
        raise RuntimeError(f"The answer does not have {num_tokens} tokens. It ends: {lines[-4:]}")
    choices = (choice for event in events.values() for choice in event.get("choices", ()))
    return Answer([*events], [each for choice in choices for each in choice.get("token_ids") or ()])
