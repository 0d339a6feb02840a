"""Turns tokens into text, one at a time."""

import codecs
from dataclasses import dataclass

from headrace.contracts.events import ScoredToken
from headrace.contracts.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    raw: bytes  # May be part of a character.
    is_special: bool
    logprob: float | None
    top_logprobs: tuple["Token", ...] = ()
    rank: int | None = None


class Detokenizer:
    """Keeps characters whole across tokens. U+FFFD appears only for bytes that never form one."""

    def __init__(self, tokenizer: Tokenizer, previous_id: int | None = None) -> None:
        self._tokenizer = tokenizer
        self._previous_id = previous_id
        self._characters = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def spell(self, scored: ScoredToken) -> Token:
        """Looks up the bytes of the text's next token, and of its top logprobs."""
        top_logprobs = tuple(self._token(*top) for top in scored.top_logprobs)
        token = self._token(scored.id, scored.logprob, top_logprobs, scored.rank)
        self._previous_id = scored.id
        return token

    def text(self, raw: bytes, *, is_last: bool = False) -> str:
        """The characters that these bytes complete."""
        return self._characters.decode(raw, is_last)

    def _token(
        self, token_id: int, logprob: float | None, top_logprobs: tuple[Token, ...] = (), rank: int | None = None
    ) -> Token:
        raw = self._tokenizer.token_bytes(token_id, self._previous_id)
        return Token(token_id, raw, token_id in self._tokenizer.special_token_ids, logprob, top_logprobs, rank)
