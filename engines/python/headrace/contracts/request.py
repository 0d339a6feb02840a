"""What the engine is asked to do."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Sampling:
    """How logits become a token. The fields apply in this order, and the defaults change nothing."""

    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_penalty: float = 1.0  # On tokens of the prompt and of the output.
    frequency_penalty: float = 0.0  # This one and the next count the output only.
    presence_penalty: float = 0.0
    no_repeat_ngram_size: int = 0  # No run of this many tokens comes twice.
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0


@dataclass(frozen=True, slots=True)
class Request:
    """Valid work for the engine. Choice `c` continues prompt `c // num_samples`."""

    id: int
    prompts: tuple[tuple[int, ...], ...]
    max_tokens: tuple[int, ...]  # One for each prompt.
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    num_samples: int = 1
    min_tokens: int = 0
    end_token_ids: frozenset[int] = frozenset()
    num_alternatives: int | None = None  # None asks for no log-probabilities, 0 for the chosen token's alone.
    scores_prompt: bool = False
    sources: tuple[tuple[int, ...], ...] = ()  # What an encoder reads, for each prompt. The prompts are its decoder's.

    @property
    def num_choices(self) -> int:
        return len(self.prompts) * self.num_samples
