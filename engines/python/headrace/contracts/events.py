"""What the engine reports. An answer's bytes are a function of its request and these events alone."""

from dataclasses import dataclass
from enum import StrEnum


class Finish(StrEnum):
    LENGTH = "length"
    END_TOKEN = "eos_token"
    STOP_STRING = "stop_sequence"


@dataclass(frozen=True, slots=True)
class ScoredToken:
    """A token with its log-probability under the model, before any bias, penalty or filter."""

    id: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()  # Best first.


@dataclass(frozen=True, slots=True)
class PromptRead:
    """A choice's first event, and its last too if no token was asked for."""

    request_id: int
    choice: int
    num_cached_tokens: int = 0
    scores: tuple[ScoredToken, ...] = ()  # If asked for: every prompt token but the first.
    finish: Finish | None = None


@dataclass(frozen=True, slots=True)
class TokenSampled:
    request_id: int
    choice: int
    token: ScoredToken
    finish: Finish | None = None


@dataclass(frozen=True, slots=True)
class RequestFailed:
    """Ends every choice of the request."""

    request_id: int
    message: str


Event = PromptRead | TokenSampled | RequestFailed
