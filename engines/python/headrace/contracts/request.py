"""What the engine is asked to do."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from headrace.contracts.adapter import Adapter
from headrace.contracts.image import PromptImage

GREEDY_BELOW = 1e-5
MODELS_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty")
"""The fields of Sampling that a model's generation config may give defaults for."""

_SEED_STRIDE = 0x9E3779B97F4A7C15  # Keeps the samples of one seed apart from those of the next seed.


@dataclass(frozen=True, slots=True)
class Watermark:
    """Kirchenbauer's watermark: the previous token picks a green list, a `share` of the vocabulary that gets `bias`."""

    share: float
    bias: float


@dataclass(frozen=True, slots=True)
class Sampling:
    """How logits become a token. The fields apply in this order, and the defaults change nothing."""

    watermark: Watermark | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_penalty: float = 1.0  # On tokens of the prompt and of the output.
    share_penalty: float = 0.0  # TGI's frequency penalty: scaled by a token's share of the prompt and output.
    frequency_penalty: float = 0.0  # This and `presence_penalty` count output tokens only.
    presence_penalty: float = 0.0
    no_repeat_ngram_size: int = 0  # No n-gram of this size occurs twice.
    bad_word_ids: Sequence[Sequence[int]] = ()  # Token sequences that must not be generated: `bad_words_ids`.
    allowed_token_ids: Sequence[int] = ()  # Empty allows every token. A grammar's mask applies after this.
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0

    @property
    def is_greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW


class Grammar(Protocol):
    """The state of a grammar matcher, for structured output."""

    def copy(self) -> "Grammar": ...

    def allowed(self) -> bytes | None:
        """The token bitmask, lowest id first. None allows all. Raises InvalidRequestError if the grammar is stuck."""
        ...

    def advance(self, token_id: int) -> None: ...


@dataclass(frozen=True, slots=True)
class Request:
    """A validated request. Choice `c` continues prompt `c // num_samples`."""

    id: int
    prompts: tuple[tuple[int, ...], ...]
    max_tokens: tuple[int, ...]  # One for each prompt.
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    num_samples: int = 1
    min_tokens: int = 0
    end_token_ids: frozenset[int] = frozenset()
    num_top_logprobs: int | None = None  # None asks for no logprobs, and 0 for the sampled token's only.
    scores_prompt: bool = False  # Asks for prompt logprobs.
    scores_as_sampled: bool = False  # Output logprobs are taken after `sampling` is applied, not from the raw logits.
    sources: tuple[tuple[int, ...], ...] = ()  # Each prompt's encoder input, if any. `prompts` then feed the decoder.
    images: tuple[tuple[PromptImage, ...], ...] = ()  # Each prompt's, in order. Empty if no prompt has any.
    type_ids: tuple[Sequence[int], ...] = ()  # For each prompt of an encoder: which text of a pair each token is from.
    wants_all_states: bool = False  # From an encoder: the hidden states of every token, and not only of the last.
    adapters: tuple[Adapter | None, ...] = ()  # One for each prompt, or empty if no prompt uses LoRA.
    grammar: Grammar | None = None  # In its initial state. Each sequence takes a copy.
    priority: int = 0  # Lower runs first.
    cache_salt: str = ""  # Prompts share prefix cache blocks only under the same salt and the same API key.
    key_name: str = ""  # The API key's name. `priority` orders a request only among that key's requests.
    noise_numbers: tuple[int, ...] = ()  # Prompts with equal numbers get equal sampling noise. Empty: all differ.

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
    """Counts each prompt's earlier copies. With a client's seed a prompt samples as if alone, but its copies differ."""
    counts: Counter[Hashable] = Counter()
    for prompt in prompts:
        yield counts[prompt]
        counts[prompt] += 1
