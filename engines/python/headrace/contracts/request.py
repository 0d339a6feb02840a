"""What the engine is asked to do."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from headrace.contracts.adapter import Adapter

GREEDY_BELOW = 1e-5
MODELS_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty")
"""The fields of Sampling for which a model may have defaults of its own."""

_SEED_STRIDE = 0x9E3779B97F4A7C15  # So that the samples under one seed are unlike those under the next.


@dataclass(frozen=True, slots=True)
class Watermark:
    """Kirchenbauer's: the previous token picks a share of the vocabulary, whose logits gain a bias."""

    share: float
    bias: float


@dataclass(frozen=True, slots=True)
class Sampling:
    """How logits become a token. The fields apply in this order, and the defaults change nothing."""

    watermark: Watermark | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_penalty: float = 1.0  # On tokens of the prompt and of the output.
    share_penalty: float = 0.0  # TGI's frequency penalty: times a token's share of prompt and output.
    frequency_penalty: float = 0.0  # This one and the next count the output only.
    presence_penalty: float = 0.0
    no_repeat_ngram_size: int = 0  # No run of this many tokens comes twice.
    banned_runs: Sequence[Sequence[int]] = ()
    allowed_token_ids: Sequence[int] = ()  # Empty is all. A grammar comes after these.
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0

    @property
    def is_greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW


class Grammar(Protocol):
    """A place in a grammar."""

    def copy(self) -> "Grammar": ...

    def allowed(self) -> bytes:
        """A bit for each token id, lowest first. Raises InvalidRequestError if the grammar cannot go on."""
        ...

    def advance(self, token_id: int) -> None: ...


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
    num_top_logprobs: int | None = None  # None asks for no log-probabilities, 0 for the chosen token's alone.
    scores_prompt: bool = False
    scores_as_sampled: bool = False  # The output's log-probabilities are taken after `sampling`, not before.
    sources: tuple[tuple[int, ...], ...] = ()  # What an encoder reads, for each prompt. The prompts are its decoder's.
    adapters: tuple[Adapter | None, ...] = ()  # For each prompt, if any has one.
    grammar: Grammar | None = None  # At its start.
    priority: int = 0  # Lower runs first.
    cache_salt: str = ""  # Prompts share cached blocks only under the same one,
    key_name: str = ""  # and the same API key. `priority` ranks a request among that key's alone.
    noise_numbers: tuple[int, ...] = ()  # For each prompt. Those with the same get the same noise. By default none do.

    @property
    def num_choices(self) -> int:
        return len(self.prompts) * self.num_samples

    def seed_of(self, choice: int) -> int:
        prompt, sample = divmod(choice, self.num_samples)
        number = self.noise_numbers[prompt] if self.noise_numbers else prompt
        return nth_seed(self.seed, number * self.num_samples + sample)


def nth_seed(seed: int, number: int) -> int:
    return (seed + number * _SEED_STRIDE) % 2**64


def count_repeats(prompts: Iterable[Hashable]) -> Iterator[int]:
    """How often each has come before. Under a client's seed a prompt is sampled as if alone, but its repeats differ."""
    counts: Counter[Hashable] = Counter()
    for prompt in prompts:
        yield counts[prompt]
        counts[prompt] += 1
