"""The engine, in terms of text."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

from headrace.contracts.events import Event, RequestFailed, TokenSampled
from headrace.contracts.request import Sampling
from headrace.contracts.runner import Runner
from headrace.contracts.settings import Settings
from headrace.contracts.stopwatch import Phase, Stopwatch
from headrace.engine.engine import Engine
from headrace.text.admission import Admission
from headrace.text.request import TextRequest
from headrace.text.transcript import Choice, Transcript


class Generator:
    """`prepare` may be called from any thread, the rest from one at a time."""

    def __init__(
        self, runner: Runner, settings: Settings | None = None, sampling_defaults: Mapping[str, Any] | None = None
    ) -> None:
        self.runner = runner
        self.admission = Admission(runner, settings or Settings(), sampling_defaults or {})
        self.engine = Engine(runner)
        self._live: dict[int, tuple[Transcript, Stopwatch]] = {}

    def prepare(self, text: TextRequest, request_id: int, default_seed: int) -> Transcript:
        return self.admission.admit(text, request_id, default_seed)

    def start(self, transcript: Transcript, stopwatch: Stopwatch | None = None) -> None:
        """From where the transcript has come to, which need not be the beginning."""
        request, choices = transcript.request, transcript.choices
        self._live[request.id] = transcript, stopwatch or Stopwatch()
        outputs = {each.index: [piece.token.id for piece in each.pieces] for each in choices if each.is_prefilled}
        self.engine.add(request, outputs, ended={each.index for each in choices if each.finish})

    def retire(self, request_id: int) -> None:
        """Does nothing if the request has ended."""
        self._live.pop(request_id, None)
        self.engine.retire(request_id)

    def reset(self) -> list[int]:
        """Starts afresh after a step that did not finish. Returns the ids of the requests that are lost."""
        lost, self._live = list(self._live), {}
        self.engine = Engine(self.runner)
        return lost

    def step(self) -> Iterator[tuple[int, Choice | RequestFailed]]:
        """Yields each change with its request's id, before making the next. The caller drains it."""
        begun, events = time.perf_counter(), self.engine.step()
        for request_id in self.engine.last_batch & self._live.keys():
            if (stopwatch := self._live[request_id][1]).phase is Phase.QUEUE:
                stopwatch.enter(Phase.PREFILL, begun)
        for event in (each for each in events if each.request_id in self._live):
            transcript, stopwatch = self._live[event.request_id]
            stopwatch.enter(Phase.POSTPROCESS)
            if change := self._record(event, transcript):
                yield event.request_id, change
            stopwatch.enter(Phase.DECODE if isinstance(event, TokenSampled) else Phase.PREFILL)

    def warm_up(self) -> None:
        """Runs one token through everything that compiles at first use, so that no request waits for it."""
        text = TextRequest([[0]], "prompt", "max_tokens", 1, sampling=Sampling(top_p=0.9), num_top_logprobs=1)
        self.engine.sampler.warm_up()
        self.start(self.prepare(text, request_id=0, default_seed=0))
        while not self.engine.is_idle:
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
