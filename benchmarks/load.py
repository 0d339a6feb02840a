"""The workload, sent to any server that speaks OpenAI's completions."""

import http.client
import itertools
import json
import random
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
NUM_PROMPT_TOKENS = NUM_NEW_TOKENS = 128
TEMPERATURE, TOP_P = 0.8, 0.95


def make_prompts(count: int, seed: int) -> list[list[int]]:
    """Random ids, so that no two prompts share a prefix that a cache could use."""
    generator = random.Random(seed)
    return [[generator.randrange(100, 49_000) for _ in range(NUM_PROMPT_TOKENS)] for _ in range(count)]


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

    def send(prompt: list[int], extra: Mapping[str, Any]) -> int:
        return complete(port, prompt, num_tokens, temperature, **extra)

    start = time.perf_counter()
    with ThreadPoolExecutor(num_streams) as clients:
        counts = list(clients.map(send, prompts, itertools.cycle(extras)))
    return sum(counts) / (time.perf_counter() - start)


def complete(port: int, prompt: list[int], num_tokens: int, temperature: float = TEMPERATURE, **extra: Any) -> int:
    body = {"prompt": prompt, "max_tokens": num_tokens, "temperature": temperature, "top_p": TOP_P, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}, **extra}
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
    try:
        connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        lines = list(connection.getresponse())
    finally:
        connection.close()
    events = [line for line in lines if line.startswith(b"data: {")]
    if not events or json.loads(events[-1][6:]).get("usage", {}).get("completion_tokens") != num_tokens:
        raise RuntimeError(f"The answer does not have {num_tokens} tokens. It ends: {lines[-4:]}")
    return num_tokens
