"""Builds the text of a request's answers from the engine's events."""

from dataclasses import dataclass
from functools import cached_property

from headrace.contracts.events import Finish, PromptRead, ScoredToken, TokenSampled
from headrace.contracts.request import Request
from headrace.contracts.tokenizer import Tokenizer
from headrace.text.decoder import Decoder, Token
from headrace.text.request import TextRequest
from headrace.text.stops import StopFinder


@dataclass(frozen=True, slots=True)
class Piece:
    """One token of a text."""

    token: Token
    text: str  # What it lets out: nothing while a character or a possible stop string is incomplete.
    offset: int  # Characters before the token's own.


class Choice:
    """One answer so far."""

    def __init__(self, index: int, text: TextRequest, request: Request, tokenizer: Tokenizer) -> None:
        self.index = index
        self.prompt_ids = request.prompts[index // request.num_samples]
        self.pieces: list[Piece] = []
        self.finish: Finish | None = None
        self.num_cached_tokens = 0
        self._request = text
        self._tokenizer = tokenizer
        self._prompt_scores: tuple[ScoredToken, ...] = ()
        self._decoder = Decoder(tokenizer, self.prompt_ids[-1])
        self._stops = StopFinder(text.stop_strings, text.keeps_stop)
        self._num_characters = 0

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces)

    @property
    def mean_logprob(self) -> float:
        return sum(piece.token.logprob or 0.0 for piece in self.pieces) / max(1, len(self.pieces))

    @cached_property
    def prompt_text(self) -> str:
        given = self._request.prompts[self.index // self._request.num_samples]
        return given if isinstance(given, str) else "".join(piece.text for piece in self.prompt_pieces)

    @cached_property
    def prompt_pieces(self) -> list[Piece]:
        first, *rest = (ScoredToken(token_id) for token_id in self.prompt_ids)
        decoder, pieces, offset = Decoder(self._tokenizer), [], 0
        for number, scored in enumerate((first, *(self._prompt_scores or rest)), start=1):
            token = decoder.spell(scored)
            text = decoder.text(b"" if self._hides(token) else token.raw, is_last=number == len(self.prompt_ids))
            pieces.append(Piece(token, text, offset))
            offset += len(text)
        return pieces

    def record(self, event: PromptRead | TokenSampled) -> None:
        self.finish = event.finish
        if isinstance(event, PromptRead):
            self._prompt_scores, self.num_cached_tokens = event.scores, event.num_cached_tokens
            return
        token, is_last = self._decoder.spell(event.token), event.finish is not None
        is_hidden = self._hides(token) or (event.finish is Finish.END_TOKEN and not self._request.keeps_stop)
        text = self._decoder.text(b"" if is_hidden else token.raw, is_last=is_last)
        released = self._stops.push(text, may_stop=len(self.pieces) + 1 >= self._request.min_tokens, is_last=is_last)
        self.pieces.append(Piece(token, released, self._num_characters))
        self._num_characters += len(text)
        if self._stops.has_stopped:
            self.finish = Finish.STOP_STRING

    def _hides(self, token: Token) -> bool:
        return token.is_special and self._request.skips_special_tokens


class Transcript:
    """Every choice of one request."""

    def __init__(self, text: TextRequest, request: Request, tokenizer: Tokenizer) -> None:
        self.request = request
        self.choices = [Choice(index, text, request, tokenizer) for index in range(request.num_choices)]

    @property
    def is_finished(self) -> bool:
        return all(choice.finish for choice in self.choices)

    @property
    def num_prompt_tokens(self) -> int:
        return sum(map(len, self.request.prompts))

    @property
    def num_generated_tokens(self) -> int:
        return sum(len(choice.pieces) for choice in self.choices)

    def by_prompt(self) -> list[list[Choice]]:
        size = self.request.num_samples
        return [self.choices[first : first + size] for first in range(0, len(self.choices), size)]

    def record(self, event: PromptRead | TokenSampled) -> Choice:
        """Returns the choice that has changed. A choice that has finished takes no more events."""
        choice = self.choices[event.choice]
        choice.record(event)
        return choice
