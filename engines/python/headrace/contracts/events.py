"""What the engine reports. An answer's bytes are a function of its request and these events alone."""

from dataclasses import dataclass
from enum import StrEnum

from headrace.contracts.errors import GenerationError, HeadraceError, InvalidRequestError


class Finish(StrEnum):
    LENGTH = "length"
    END_TOKEN = "eos_token"
    STOP_STRING = "stop_sequence"


@dataclass(frozen=True, slots=True)
class ScoredToken:
    """A token with its logprob: from the raw logits, unless the request sets `scores_as_sampled`."""

    id: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()  # Best first.
    rank: int | None = None  # For prompt tokens only. 1 is the most likely token.


@dataclass(frozen=True, slots=True)
class PrefillDone:
    """A choice's first event, and its last too if no token was asked for."""

    request_id: int
    choice: int
    num_cached_tokens: int = 0
    scores: tuple[ScoredToken, ...] = ()  # Prompt logprobs, if requested: for every token but the first.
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
    field: str | None = None  # The request's field at fault. None if the failure is the server's.

    @property
    def error(self) -> HeadraceError:
        return InvalidRequestError(self.message, self.field) if self.field else GenerationError(self.message)


Event = PrefillDone | TokenSampled | RequestFailed
