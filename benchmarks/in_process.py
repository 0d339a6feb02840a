"""Headrace's engine with no server around it."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks import load
from headrace.backends import load_runner
from headrace.client.workload import TEMPERATURE, TOP_P
from headrace.contracts.request import Request, Sampling
from headrace.contracts.runner import Chunk
from headrace.contracts.settings import Setting, Settings
from headrace.engine.engine import Engine
from headrace.engine.sampling.rules import SampleRow
from headrace.engine.sequence import Sequence
from headrace.planning.machine import share_out
from headrace.planning.notes import Notes
from headrace.planning.planner import plan_load, resolve_model


def _request(number: int, prompt: list[int]) -> Request:
    sampling = Sampling(temperature=TEMPERATURE, top_p=TOP_P)
    return Request(number, (tuple(prompt),), (load.NUM_NEW_TOKENS,), sampling, seed=number)


class InProcess:
    def __init__(self, model_dir: Path, quantize: str, kv_cache_dtype: str = "auto") -> None:
        given = {"option.quantize": quantize, "option.enable_prefix_caching": "false", "option.speculate": "0"}
        given["option.model_id"] = str(model_dir)  # It may be a GGUF file.
        given["option.kv_cache_dtype"] = kv_cache_dtype
        settings = Settings(Setting(key, value, "benchmark") for key, value in given.items())
        plan = plan_load(resolve_model(None, settings, Notes()), share_out(settings))
        self.runner: Any = load_runner(plan.load, settings)
        self._engine = Engine(self.runner)
        self.measure_throughput([[100]], 1)

    def measure_throughput(self, prompts: list[list[int]], num_streams: int) -> float:
        start = time.perf_counter()
        for first in range(0, len(prompts), num_streams):
            for number, prompt in enumerate(prompts[first : first + num_streams]):
                self._engine.add(_request(number, prompt))
            while not self._engine.is_idle:
                self._engine.step()
        return len(prompts) * load.NUM_NEW_TOKENS / (time.perf_counter() - start)

    def step_seconds(self, num_steps: int = 32) -> float:
        """The mean time of a decode step with one stream."""
        self._engine.add(_request(0, load.make_prompts(1)[0]))
        self._engine.step()
        start = time.perf_counter()
        for _ in range(num_steps):
            self._engine.step()
        self._engine.retire(0)
        return (time.perf_counter() - start) / num_steps

    def sampling(self, num_streams: int) -> Callable[[], object]:
        """Returns a function that samples one token for each of the workload's prompts."""
        prompts = load.make_prompts(num_streams)
        logits = np.stack([self.logits(prompt)[-1] for prompt in prompts])
        sample_rows = [SampleRow(Sequence(_request(*numbered), 0), None) for numbered in enumerate(prompts)]
        return lambda: list(self._engine.sampler.pick(logits, sample_rows))

    def logits(self, token_ids: list[int]) -> NDArray[np.float32]:
        capabilities = self.runner.capabilities
        blocks, step = range(-(-len(token_ids) // capabilities.block_size)), capabilities.max_step_tokens
        parts = ((token_ids[start : start + step], start) for start in range(0, len(token_ids), step))
        batches = ([Chunk(part, start, blocks, len(part))] for part, start in parts)
        return np.concatenate([rows.copy() for batch in batches for rows in self.runner.run(batch)])
