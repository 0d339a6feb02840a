"""What every dialect, and the Python API, translates a request into."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from headrace.contracts.request import Sampling
from headrace.contracts.tokenizer import Message


@dataclass(frozen=True, slots=True)
class Chat:
    messages: Sequence[Message]  # Each has a `role`, and a string as its `content`.
    variables: Mapping[str, Any]  # For the template.


Prompt = str | Sequence[int] | Chat


@dataclass(frozen=True, slots=True)
class TextRequest:
    """Each value is in its range. What depends on the model has yet to be checked."""

    prompts: Sequence[Prompt]
    prompt_field: str  # This and the next are the client's own names, for error messages.
    max_tokens_field: str
    max_tokens: int | None = None  # Refused if it does not fit.
    default_max_tokens: int | None = None  # Shortened to fit. None is all the room left.
    max_length: int | None = None  # These two count the prompt too, as in `transformers`. `max_tokens` wins.
    min_length: int = 0
    sampling: Sampling = field(default_factory=Sampling)
    seed: int | None = None
    num_samples: int = 1
    min_tokens: int = 0
    ignores_eos: bool = False
    stop_strings: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    keeps_stop: bool = False
    adds_special_tokens: bool | None = None  # None adds them to a string, and leaves them to a chat's template.
    skips_special_tokens: bool = True
    num_alternatives: int | None = None
    scores_prompt: bool = False
