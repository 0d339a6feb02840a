"""The step loop of an encoder: the scheduler plans flat batches of texts, and each text's states are pooled."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.request import Request
from headrace.contracts.runner import EncoderRunner
from headrace.contracts.turns import checkpoint
from headrace.engine.scheduler import Plan, Scheduler
from headrace.engine.sequence import Sequence

Floats = NDArray[np.float32]
Pool = Callable[[int, Floats], Floats]
"""From an input's number and its states to its vector."""


class Tokens(NamedTuple):
    ids: Collection[int]
    type_ids: list[int] | tuple[()] = ()


@dataclass(eq=False, slots=True)
class _Call:
    request: Request
    pool: Pool
    waiting: deque[int]  # The inputs that the scheduler has not been given yet.
    live: dict[Sequence, list[Floats]] = field(default_factory=dict)  # With the states of each one's earlier chunks.
    vectors: dict[int, Floats] = field(default_factory=dict)
    error: Exception | None = None


class EncodingEngine:
    """Any thread may call `encode`. Whichever has its turn runs a step, which holds the texts of all of them."""

    def __init__(self, runner: EncoderRunner) -> None:
        self.runner = runner
        self._scheduler = Scheduler(runner.capabilities)
        self._calls: dict[int, _Call] = {}
        self._numbers = itertools.count()
        self._lock = threading.Lock()

    def check(self, tokens: Tokens) -> None:
        """A bad id would fail the whole step. A tokenizer may know more tokens than its model does."""
        if (highest := max(tokens.ids)) >= self.runner.vocab_size:
            raise InvalidRequestError(f"An input has the token id {highest}, which the model lacks.")

    def encode(self, inputs: list[Tokens], pool: Pool, wants_all_states: bool) -> list[Floats]:
        """Each input must have passed `check`, and fit the context."""
        prompts, type_ids = tuple(tuple(tokens.ids) for tokens in inputs), tuple(tokens.type_ids for tokens in inputs)
        number = next(self._numbers)
        own = {"type_ids": type_ids, "wants_all_states": wants_all_states, "cache_salt": str(number)}
        request = Request(number, prompts, (0,) * len(inputs), **own)  # type: ignore[arg-type]
        # Longest first, so that a backend that pads finds texts of similar lengths together.
        call = _Call(request, pool, deque(sorted(range(len(inputs)), key=lambda choice: -len(prompts[choice]))))
        with self._lock:
            self._calls[number] = call
        try:
            while (call.waiting or call.live) and not call.error:
                checkpoint()
                with self._lock:
                    if (call.waiting or call.live) and not call.error:
                        self._step()
        finally:
            with self._lock:
                self._drop(self._calls.pop(number))
        if call.error:
            raise call.error
        return [call.vectors[choice] for choice in range(len(inputs))]

    def _step(self) -> None:
        for call in self._calls.values():  # The scheduler's work grows with its queue, so it gets a batch at a time.
            while call.waiting and len(call.live) < self.runner.capabilities.max_sequences:
                self._scheduler.add(sequence := Sequence(call.request, call.waiting.popleft()))
                call.live[sequence] = []
        self._run(self._scheduler.plan())

    def _run(self, plan: Plan) -> None:
        """If a step fails, each call's part of it runs again alone, so that one call cannot fail another."""
        calls = {self._calls[sequence.request.id] for sequence, _ in plan}
        try:
            self._record(plan, [*self.runner.run([chunk for _, chunk in plan])])
        except Exception as error:
            for call in calls:
                if len(calls) == 1:
                    call.error = error
                    self._drop(call)
                elif own := [(sequence, chunk) for sequence, chunk in plan if sequence in call.live]:
                    self._run(own)

    def _record(self, plan: Plan, results: list[Floats]) -> None:
        for (sequence, chunk), states in zip([entry for entry in plan if entry[1].num_logits], results, strict=True):
            call = self._calls[sequence.request.id]
            earlier = call.live[sequence] if chunk.start else []  # A preempted sequence starts again.
            if sequence.num_pending_tokens:
                call.live[sequence] = [*earlier, states]
                continue
            call.vectors[sequence.choice] = call.pool(sequence.choice, np.concatenate([*earlier, states]))
            del call.live[sequence]
            self._scheduler.remove(sequence)

    def _drop(self, call: _Call) -> None:
        call.waiting.clear()
        while call.live:
            self._scheduler.remove(call.live.popitem()[0])
