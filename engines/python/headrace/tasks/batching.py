"""Runs a dynamic batch of requests so that a bad one fails alone."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from headrace.contracts.errors import InvalidRequestError
from headrace.contracts.tasks import wrong_route
from headrace.dialects.body_limits import FOR_TEXT, BodyLimits
from headrace.dialects.call import HttpCall
from headrace.dialects.djl.payloads import read_payload

MAX_ITEMS = 2048  # In one request, as at OpenAI.
MAX_CHARACTERS = 1_000_000  # In one request, for the tasks that do not truncate their texts first.
MAX_TEXT_CHARACTERS = 200_000  # In one text of such a request.

_MAX_ROWS = 32
_CPU_PASS_TOKENS, _GPU_PASS_TOKENS = 1024, 16384


@dataclass(frozen=True, slots=True)
class Work:
    """One parsed request, ready to be batched."""

    items: Sequence[Any]
    answer: Callable[[list[Any]], Any]  # From the items' results to a JSON value, or an Encoded.
    parameters: dict[str, Any] = field(default_factory=dict)
    num_tokens: int = 0  # If the task has counted them.


@dataclass(frozen=True, slots=True)
class Encoded:
    """An answer that is not JSON."""

    headers: dict[str, str]
    body: bytes


class Task(Protocol):
    tokenizer: Any
    uses_own_threads: bool  # Its library keeps a thread pool for each thread that calls it.

    @property
    def model(self) -> Any: ...

    def read(self, call: HttpCall) -> Work: ...

    def run(self, items: list[Any], parameters: dict[str, Any]) -> list[Any]:
        """Returns one result for each item, and calls `checkpoint` before each forward pass."""
        ...


def run_batch(task: Task, works: dict[int, Work]) -> dict[int, Any]:
    """Each request's JSON value, or its exception. Requests with equal parameters run together."""
    groups: dict[str, dict[int, Work]] = defaultdict(dict)
    for request_id, work in works.items():
        groups[repr(sorted(work.parameters.items()))][request_id] = work
    return {key: outcome for group in groups.values() for key, outcome in _run_together(task, group).items()}


def rows_in_a_pass(num_tokens: int, device: str) -> int:
    """How many rows of `num_tokens` go into one forward pass. Other requests can run only between passes."""
    return max(1, min(_MAX_ROWS, (_CPU_PASS_TOKENS if device == "cpu" else _GPU_PASS_TOKENS) // max(1, num_tokens)))


def check_count(num_items: int) -> None:
    if not 0 < num_items <= MAX_ITEMS:
        raise InvalidRequestError(f"A request takes 1 to {MAX_ITEMS} inputs, not {num_items}.")


def read_inputs(
    call: HttpCall, task: str, limits: BodyLimits = FOR_TEXT, beside_inputs: Iterable[str] = ()
) -> tuple[Any, dict[str, Any]]:
    """The `inputs` and `parameters` of DJL's pipeline schema. Without `inputs`, the whole body is the input.

    The parameters that are named in `beside_inputs` may also stand there.
    """
    if call.route not in ("/invocations", "/predictions", "/"):
        raise wrong_route(call.model_name, task)
    payload = read_payload(call.body, call.header("content-type"), limits)
    if not isinstance(payload, dict):
        return payload, {}
    parameters = payload.pop("parameters", None) or {}
    if not isinstance(parameters, dict):
        raise InvalidRequestError("`parameters` must be an object.", "parameters")
    return payload.get("inputs", payload), {
        name: payload[name] for name in beside_inputs if name in payload
    } | parameters


def limit_text(texts: Iterable[str]) -> None:
    lengths = [*map(len, texts)]
    if sum(lengths) > MAX_CHARACTERS:
        raise InvalidRequestError(
            f"The request has {sum(lengths)} characters; the limit is {MAX_CHARACTERS}.", "inputs"
        )
    if (longest := max(lengths, default=0)) > MAX_TEXT_CHARACTERS:
        raise InvalidRequestError(f"A text has {longest} characters; the limit is {MAX_TEXT_CHARACTERS}.", "inputs")


def _run_together(task: Task, works: dict[int, Work]) -> dict[int, Any]:
    try:
        parameters = next(iter(works.values())).parameters
        results = iter(task.run([item for work in works.values() for item in work.items], dict(parameters)))
        return {key: work.answer([next(results) for _ in work.items]) for key, work in works.items()}
    except Exception as error:
        if len(works) == 1:
            return dict.fromkeys(works, error)
    return {key: _run_together(task, {key: work})[key] for key, work in works.items()}
