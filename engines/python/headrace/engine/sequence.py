"""The state of one choice of a request, inside the engine."""

import copy
import hashlib
from array import array
from collections import Counter
from functools import cached_property

from headrace.contracts.events import Finish, ScoredToken
from headrace.contracts.request import Grammar, Request
from headrace.engine.images import block_digest


class Sequence:
    """Tracks the tokens that are known and how many of them are computed. Each step closes some of the gap."""

    def __init__(self, request: Request, choice: int) -> None:
        prompt_number = choice // request.num_samples
        self.request = request
        self.choice = choice
        self.seed = request.seed_of(choice)
        self.prompt = request.prompts[prompt_number]
        self.source = request.sources[prompt_number] if request.sources else ()
        self.images = request.images[prompt_number] if request.images else ()
        self.type_ids = request.type_ids[prompt_number] if request.type_ids else ()
        self.adapter = request.adapters[prompt_number] if request.adapters else None
        self.max_tokens = request.max_tokens[prompt_number]
        self.token_ids = list(self.prompt)
        self.output_counts: Counter[int] = Counter()
        self.prompt_scores: list[ScoredToken] = []
        self.is_prefilled = False
        self.num_computed_tokens = 0
        self.num_cached_tokens = len(self.prompt)  # The shortest prefix cache hit over all its admissions.
        self.rank = request.priority  # Set by the scheduler. Lower runs first.
        self.resume_points: list[int] = []  # Set by the Cache: block counts at which a later prompt may resume.
        self._block_keys: list[bytes] = []

    @cached_property
    def grammar(self) -> Grammar | None:
        """Copied at first use, so that a request with many choices does not stall one step."""
        return self.request.grammar and self.request.grammar.copy()

    @cached_property
    def root_key(self) -> bytes:
        """Everything but the tokens that decides whether cached blocks may be shared."""
        adapter = self.adapter and self.adapter.key
        return hashlib.sha256(repr((adapter, self.request.key_name, self.request.cache_salt)).encode()).digest()

    @property
    def num_pending_tokens(self) -> int:
        return len(self.token_ids) - self.num_computed_tokens

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - len(self.prompt)

    @property
    def is_decoding(self) -> bool:
        return self.num_pending_tokens == 1 and self.num_computed_tokens > 0

    @property
    def first_logit_position(self) -> int:
        """The first token whose logits are still needed. Logits are not cached, so that token has to run."""
        if self.request.wants_all_states:
            return 0
        if self.request.scores_prompt and not self.is_prefilled:
            return len(self.prompt_scores)
        return len(self.token_ids) - 1

    def block_key(self, number: int, block_size: int) -> bytes:
        """The prefix cache key of block `number`, which must be full: a hash of all tokens and images up to its end."""
        keys = self._block_keys
        for start in range(len(keys) * block_size, (number + 1) * block_size, block_size):
            tokens = array("i", self.token_ids[start : start + block_size]).tobytes()
            images = block_digest(self.images, start, start + block_size)
            keys.append(hashlib.sha256((keys[-1] if keys else self.root_key) + tokens + images).digest())
        return keys[number]

    def after(self, draft: list[int]) -> "Sequence":
        """What a sampler would see once those tokens had been appended, but with no grammar, which cannot go back."""
        later = copy.copy(self)
        later.token_ids, later.output_counts = self.token_ids + draft, self.output_counts.copy()
        later.output_counts.update(draft)
        later.grammar = None
        return later

    def append(self, token_id: int) -> Finish | None:
        self.token_ids.append(token_id)
        self.output_counts[token_id] += 1
        if token_id in self.request.end_token_ids:
            return Finish.END_TOKEN
        if self.grammar:
            self.grammar.advance(token_id)
        return Finish.LENGTH if self.num_output_tokens == self.max_tokens else None
