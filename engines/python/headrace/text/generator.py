"""Owns the live requests: starts each in the engine, turns its tokens into text, and frees it."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from headrace.contracts.events import Event, RequestFailed, TokenSampled
from headrace.contracts.request import Sampling
from headrace.contracts.runner import Runner
from headrace.contracts.settings import Settings
from headrace.contracts.stopwatch import Phase, Stopwatch
from headrace.engine.engine import Engine, EngineLoad
from headrace.text.admission import Admission
from headrace.text.request import TextRequest
from headrace.text.transcript import Choice, Transcript

if TYPE_CHECKING:
    from headrace.vision.vision import Vision


class _Live(NamedTuple):
    transcript: Transcript
    stopwatch: Stopwatch
    handle: Any


class Generator:
    """`prepare` and `load` may be called from any thread, the rest from one thread at a time."""

    def __init__(
        self,
        runner: Runner,
        settings: Settings | None = None,
        sampling_defaults: Mapping[str, Any] | None = None,
        vision: "Vision | None" = None,
        new_engine: Callable[[], Engine] | None = None,
    ) -> None:
        self.runner, self.vision = runner, vision
        self._admission = Admission(runner, settings or Settings(), sampling_defaults or {}, vision)
        self.adapters = self._admission.adapters  # The registered LoRA adapters, by name.
        self._new_engine = new_engine or partial(Engine, runner)
        self.engine = self._new_engine()
        self._live: dict[int, _Live] = {}

    @property
    def is_idle(self) -> bool:
        return not self._live

    def load(self) -> EngineLoad:
        """An image counts as a step, since a worker that only encodes is making progress too."""
        load = self.engine.load()
        return replace(load, num_steps=load.num_steps + self.vision.num_answers) if self.vision else load

    def prepare(self, text: TextRequest, request_id: int, default_seed: int) -> Transcript:
        return self._admission.admit(text, request_id, default_seed)

    def start(self, transcript: Transcript, stopwatch: Stopwatch | None = None, handle: Any = None) -> None:
        """Continues after any tokens in the transcript. `step` and `retire` return `handle`, by default the id."""
        request, choices = transcript.request, transcript.choices
        self._live[request.id] = _Live(transcript, stopwatch or Stopwatch(), handle or request.id)
        prefilled = (choice for choice in choices if choice.is_prefilled)
        outputs = {choice.index: [piece.token.id for piece in choice.pieces] for choice in prefilled}
        self.engine.add(request, outputs, ended={choice.index for choice in choices if choice.finish})

    def retire(self, request_id: int) -> Any:
        """Frees a finished, failed or cancelled request. Returns its handle, or None if it was freed already."""
        self.engine.retire(request_id)
        return live.handle if (live := self._live.pop(request_id, None)) else None

    def reset(self) -> list[int]:
        """Starts afresh after a step that did not finish. Returns the ids of the requests that are lost."""
        lost, self._live = list(self._live), {}
        self.engine.close()
        self.engine = self._new_engine()
        return lost

    def step(self) -> Iterator[tuple[Any, Choice | RequestFailed]]:
        """Yields each change with its request's handle. A request is retired before its last change. Drain this."""
        begun, events = time.perf_counter(), self.engine.step()
        for request_id in self.engine.last_batch & self._live.keys():
            if (stopwatch := self._live[request_id].stopwatch).phase is Phase.QUEUE:
                stopwatch.enter(Phase.PREFILL, begun)
        for event in (event for event in events if event.request_id in self._live):
            transcript, stopwatch, handle = self._live[event.request_id]
            stopwatch.enter(Phase.POSTPROCESS)
            if change := self._record(event, transcript):
                yield handle, change
            stopwatch.enter(Phase.DECODE if isinstance(event, TokenSampled) else Phase.PREFILL)

    def warm_up(self) -> None:
        """Runs one token through everything that compiles at first use, so no request waits for a compiler."""
        text = TextRequest([[0]], "prompt", "max_tokens", 1, sampling=Sampling(top_p=0.9), num_top_logprobs=1)
        self.engine.sampler.warm_up()
        self.start(self.prepare(text, request_id=0, default_seed=0))
        while not self.is_idle:
            list(self.step())

    def _record(self, event: Event, transcript: Transcript) -> Choice | RequestFailed | None:
        if isinstance(event, RequestFailed):
            self.retire(event.request_id)
            return event
        choice = transcript.record(event)
        if transcript.is_finished:
            self.retire(event.request_id)
        elif choice and choice.finish:
            self.engine.retire(event.request_id, event.choice)
        return choice
