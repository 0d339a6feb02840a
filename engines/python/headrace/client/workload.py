"""The load generator: concurrent streams, each of which sends its next request once the last is answered."""

import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from multiprocessing.pool import ThreadPool
from typing import Any

from headrace.client.openai_api import Client, text_of
from headrace.contracts.errors import GenerationError

TEMPERATURE, TOP_P = 0.8, 0.95
PERCENTILES = (50, 90, 99)

# Each word is one token in any English vocabulary.
_WORDS = """time year people way day man thing woman life child world school state family student group country problem
    hand part place case week company system program question work night point home water room mother area money story
    fact month right study book eye job word business side kind head house service friend father power hour game line
    end member law car city name team""".split()  # noqa: SIM905


@dataclass(frozen=True, slots=True)
class Answer:
    times: list[float]  # When each event with tokens arrived, in seconds after the request.
    seconds: float
    num_tokens: int  # From the server's usage, or else the number of events with tokens.
    num_prompt_tokens: int | None
    num_cached_tokens: int
    token_ids: list[int]  # If the request asked for them.


@dataclass(slots=True)
class Round:
    num_streams: int
    seconds: float = 0.0  # From the first request to the last byte.
    answers: list[Answer] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    @property
    def tokens_per_second(self) -> float:
        return sum(answer.num_tokens for answer in self.answers) / self.seconds

    def summary(self) -> dict[str, Any]:
        """What `headrace bench --json` writes."""
        answers, prompts = self.answers, [answer.num_prompt_tokens for answer in self.answers]
        return {
            "streams": self.num_streams,
            "requests": len(answers) + len(self.errors),
            "errors": len(self.errors),
            "seconds": self.seconds,
            "prompt_tokens": None if None in prompts else sum(filter(None, prompts)),
            "output_tokens": sum(answer.num_tokens for answer in answers),
            "output_tokens_per_second": self.tokens_per_second,
            "requests_per_second": len(answers) / self.seconds,
            "time_to_first_token_ms": percentiles([answer.times[0] for answer in answers if answer.times]),
            "time_between_tokens_ms": percentiles([b - a for answer in answers for a, b in pairwise(answer.times)]),
            "request_duration_ms": percentiles([answer.seconds for answer in answers]),
        }


def run(
    client: Client,
    route: str,
    bodies: Sequence[Mapping[str, Any]],
    num_streams: int,
    on_answer: Callable[[], object] = lambda: None,
) -> Round:
    def attempt(body: Mapping[str, Any]) -> None:
        try:
            result.answers.append(send(client, route, body))
        except GenerationError as error:
            result.errors.append(str(error))

    result, start = Round(num_streams), time.perf_counter()
    with ThreadPool(num_streams) as streams:  # An executor's threads would hold up Ctrl-C.
        for _ in streams.imap_unordered(attempt, bodies):
            on_answer()
    result.seconds = time.perf_counter() - start
    return result


def send(client: Client, route: str, body: Mapping[str, Any]) -> Answer:
    times: list[float] = []
    token_ids: list[int] = []
    usage: dict[str, Any] = {}
    start = time.perf_counter()
    for event in client.stream(route, body):
        choices, usage = event.get("choices") or (), event.get("usage") or usage
        token_ids += (token_id for choice in choices for token_id in choice.get("token_ids") or ())
        is_last = any(choice.get("finish_reason") for choice in choices)
        has_chat_text = text_of(event) or text_of(event, "reasoning_content")
        has_text = has_chat_text or any(choice.get("text") for choice in choices)
        if has_text or (is_last and not times):
            times.append(time.perf_counter() - start)
    seconds, num_tokens = time.perf_counter() - start, usage.get("completion_tokens") or len(times)
    num_cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return Answer(times, seconds, num_tokens, usage.get("prompt_tokens"), num_cached, token_ids)


def parameters(num_tokens: int, ignores_end: bool = True) -> dict[str, Any]:
    fields = {"max_tokens": num_tokens, "temperature": TEMPERATURE, "top_p": TOP_P}
    return fields | {"stream_options": {"include_usage": True}} | ({"ignore_eos": True} if ignores_end else {})


def random_text(num_words: int) -> str:
    """Unseeded, so that no prompt of this run or an earlier one is in the server's prefix cache."""
    return " ".join(random.choices(_WORDS, k=num_words))


def percentiles(seconds: Sequence[float]) -> dict[str, float] | None:
    """In milliseconds."""
    if not seconds:
        return None
    cuts = statistics.quantiles(seconds, n=100, method="inclusive") if seconds[1:] else [seconds[0]] * 99
    return {f"p{percentile}": 1000 * cuts[percentile - 1] for percentile in PERCENTILES}
